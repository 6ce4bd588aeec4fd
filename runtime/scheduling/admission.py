"""Admission control: decides whether a request is admitted, and where in the queue it goes."""

import math
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from ...client.caller import DEFAULT_KEY
from ...client.errors import Reason, UnavailableError, retry_later_error
from ...client.fields import DEFAULT_PRIORITY
from .fair_share import STORED_WEIGHT, FairShare, VirtualTimes, times_for_ordering
from .queued_request import (
    STORED_PRIORITY,
    NewRequest,
    QueuedRequest,
    goes_before,
    predict_end_times,
    predict_latency,
    usable_share,
)
from .service_rate import ServiceRate

# For each key.
MAX_QUEUE = 2000
# A rejected caller is expected back within this long after the time that it was told to retry at.
_RETURN_SECONDS = 15
# A request counts as being as long as another if it has this share of the other's work.
_SIMILAR_LENGTH = 0.8
# While the queue is no fuller than this, a key may exceed its share, so that the device always has batches to run.
_UNCONTENDED_SHARE = 0.5
# A queue takes this many stored jobs, so that the next is there when one ends. It takes more, to fill batches, only
# while all its work is under this share of `max_wait`. The rest wait in the store, and take no memory.
_MIN_STORED_JOBS = 2
_STORED_SHARE = 0.25
# In seconds. Nobody waits for a stored job, so it is never late.
_STORED_LATENCY_BUDGET = 1e9


class Admission(NamedTuple):
    """The decision to admit a request."""

    # Its index in the queue, once the evicted requests have left.
    position: int
    latency_budget: float
    predicted_latency: float
    # As the queue is to hold them.
    priority: int
    weight: float
    virtual_finish: float
    # Other keys' requests that must be rejected after all, to make room for this one.
    evicted: tuple[QueuedRequest, ...] = ()


class _Place(NamedTuple):
    """A position in a queue, and what a request there would have to wait for."""

    position: int
    work_ahead: float
    seconds_too_late: float


@dataclass
class AdmissionController:
    """Admits a request if it is predicted to end in time and is within its key's share. It makes no other one late.

    Short requests fit into a nearly full queue first, and could starve long ones. So the controller remembers the
    longest request that keeps being rejected, and once that has waited for `max_wait`, it reserves room for it. Keys
    that have had more of the device than that request's must leave the room at once.
    """

    starved_work: float = 0
    starved_priority: int = DEFAULT_PRIORITY
    starved_key: str = DEFAULT_KEY
    starved_since: float = 0
    # If that request has not come back by then, it is forgotten.
    starved_until: float = -1

    def decide(
        self,
        request: NewRequest,
        queue: list[QueuedRequest],
        now: float,
        max_wait: float,
        rate: ServiceRate,
        shares: FairShare,
    ) -> Admission:
        """Returns the request's place in the queue, or raises UnavailableError to reject it."""
        if request.work > request.deadline:
            raise UnavailableError(
                f"this request takes about {request.work:.3g} s here, so it would end with its deadline passed; "
                "allow it longer, or ask for fewer steps or pixels",
                Reason.DEADLINE_PASSED,
            )
        shares.update(request, queue, now, max_wait)
        times = shares.times_of(request, queue, max_wait)
        if request.is_stored:
            return _admit_stored_job(request, times, queue, max_wait, rate)
        if all(_yields_to(times, each) for each in queue):
            admission = _admit_to_idle_device(request, times, max_wait)
        else:
            admission = self._admit_to_queue(request, times, queue, now, max_wait, rate, shares)
        self._record_admitted(request)
        shares.charge(request, times, max_wait)
        for evicted in admission.evicted:
            shares.refund(evicted)
        return admission

    def _admit_to_queue(
        self,
        request: NewRequest,
        times: VirtualTimes,
        queue: list[QueuedRequest],
        now: float,
        max_wait: float,
        rate: ServiceRate,
        shares: FairShare,
    ) -> Admission:
        usable_wait = usable_share(request.priority) * max_wait
        # The real seconds that a second of work takes on this device, by the pessimistic estimate.
        slowdown = rate.safe_slowdown
        queued_work = sum(each.remaining_work for each in queue if not _yields_to(times, each))
        is_over_share = shares.is_over_share(times, usable_wait / slowdown)
        if is_over_share and slowdown * (queued_work + request.work) > _UNCONTENDED_SHARE * usable_wait:
            seconds = slowdown * shares.work_until_within_share(times, usable_wait / slowdown)
            raise _overloaded_error(request, max_wait, _seconds_until_room(seconds, queued_work, rate))

        def find_place(among: list[QueuedRequest]) -> _Place:
            return _find_place(request, times, among, now, min(request.deadline, usable_wait), slowdown, shares)

        place, evicted = find_place(queue), []
        if place.seconds_too_late > 0 and not is_over_share:
            evictable = shares.evictable_by(request, times, queue, usable_share(1) * max_wait / slowdown)
            evicted = _choose_evicted(evictable, queue[: place.position], place.seconds_too_late / slowdown)
        if evicted:
            leaving = set(evicted)
            place = find_place([each for each in queue if each not in leaving])
        seconds_too_late = place.seconds_too_late
        if self._must_leave_room(request, times, shares, now, max_wait):
            starved_latency = predict_latency(self.starved_work, queued_work + request.work, slowdown)
            seconds_too_late = max(seconds_too_late, starved_latency - usable_wait)
        if seconds_too_late <= 0 and sum(each.key == request.key for each in queue) < MAX_QUEUE:
            latency = predict_latency(request.work, place.work_ahead, rate.expected_slowdown)
            budget = min(max_wait, request.deadline)
            return Admission(
                place.position, budget, latency, request.priority, request.weight, times.finish, tuple(evicted)
            )

        retry_after = _seconds_until_room(seconds_too_late, queued_work, rate)
        if request.deadline >= max_wait and request.work <= usable_wait:
            self._record_rejected(request, now, retry_after)
        raise _overloaded_error(request, max_wait, retry_after)

    def _must_leave_room(
        self, request: NewRequest, times: VirtualTimes, shares: FairShare, now: float, max_wait: float
    ) -> bool:
        """Whether this request may come in only if the starved one would still fit behind it."""
        if now >= self.starved_until or self._is_as_long_as_starved(request):
            return False
        if request.key == self.starved_key:
            return request.priority >= self.starved_priority and now > self.starved_since + max_wait
        return shares.is_ahead(times.start) and times.start > shares.clocks.get(self.starved_key, -math.inf)

    def _is_as_long_as_starved(self, request: NewRequest) -> bool:
        return request.work >= _SIMILAR_LENGTH * self.starved_work

    def _record_admitted(self, request: NewRequest) -> None:
        if self._is_as_long_as_starved(request):
            self.starved_until = -1

    def _record_rejected(self, request: NewRequest, now: float, retry_after: int) -> None:
        is_much_longer = _SIMILAR_LENGTH * request.work > self.starved_work
        if now > self.starved_until or is_much_longer:
            self.starved_work = 0
            self.starved_since = now
        if self._is_as_long_as_starved(request):
            self.starved_work = max(self.starved_work, request.work)
            self.starved_priority, self.starved_key = request.priority, request.key
            self.starved_until = math.ceil(now) + retry_after + _RETURN_SECONDS


def _yields_to(times: VirtualTimes, other: QueuedRequest) -> bool:
    """Whether `other` is a stored job that a new request goes before. It is, until its own turn has come."""
    return other.is_stored and times.start < other.virtual_finish


def _admit_to_idle_device(request: NewRequest, times: VirtualTimes, max_wait: float) -> Admission:
    """An idle device takes any request. One that is longer than `max_wait` gets a budget of its own work plus that."""
    budget = max_wait
    if request.work > max_wait:
        budget += request.work / usable_share(DEFAULT_PRIORITY)
    return Admission(0, min(budget, request.deadline), request.work, request.priority, request.weight, times.finish)


def _admit_stored_job(
    request: NewRequest, times: VirtualTimes, queue: list[QueuedRequest], max_wait: float, rate: ServiceRate
) -> Admission:
    queued_work = sum(each.remaining_work for each in queue)
    latency = predict_latency(request.work, queued_work, rate.expected_slowdown)
    if sum(each.is_stored for each in queue) >= _MIN_STORED_JOBS and latency > _STORED_SHARE * max_wait:
        retry_after = max(1, math.ceil(rate.expected_slowdown * queue[0].remaining_work))
        raise retry_later_error("the server has enough stored jobs for now", Reason.OVERLOADED, retry_after)
    return Admission(len(queue), _STORED_LATENCY_BUDGET, latency, STORED_PRIORITY, STORED_WEIGHT, times.finish)


def _find_place(
    request: NewRequest,
    times: VirtualTimes,
    queue: list[QueuedRequest],
    now: float,
    latency_limit: float,
    slowdown: float,
    shares: FairShare,
) -> _Place:
    """Moves the request up from the back, but never past one that it would make late. So nothing waits for ever."""
    # The work that is ahead of each position, and last of all, the whole queue's.
    work_ahead = [0.0, *accumulate(queued.remaining_work for queued in queue)]
    end_times = list(predict_end_times(queue, now, slowdown))
    times = times_for_ordering(request, times, queue)

    def seconds_too_late(position: int) -> float:
        return predict_latency(request.work, work_ahead[position], slowdown) - latency_limit

    def may_overtake(position: int) -> bool:
        other = queue[position - 1]
        if other.is_stored:
            return _yields_to(times, other)
        would_miss_deadline = request.deadline == latency_limit and seconds_too_late(position) > 0
        if other.key == request.key:
            must_hurry = would_miss_deadline and request.priority <= other.priority
            should_overtake = must_hurry or goes_before(request.priority, request.work, other)
            latest_end = other.latest_end(request.priority)
        else:
            should_overtake = would_miss_deadline or shares.may_overtake(request, times, other)
            latest_end = other.latest_end(priority=1)
        return should_overtake and end_times[position - 1] + slowdown * request.work <= latest_end

    position = len(queue)
    while position and may_overtake(position):
        position -= 1
    return _Place(position, work_ahead[position], seconds_too_late(position))


def _choose_evicted(
    evictable: list[QueuedRequest], ahead: list[QueuedRequest], work_to_free: float
) -> list[QueuedRequest]:
    """Picks the latest of the evictable requests that are ahead and have not started. It picks none unless enough."""
    evicted = []
    for other in sorted(set(evictable) & set(ahead), key=lambda each: -each.arrival):
        if not other.has_started:
            evicted.append(other)
            work_to_free -= other.remaining_work
            if work_to_free <= 0:
                return evicted
    return []


def _seconds_until_room(seconds_too_late: float, queued_work: float, rate: ServiceRate) -> int:
    """How long until enough of the queue has been served for the request to fit, or else all of it."""
    safe_seconds = min(seconds_too_late, rate.safe_slowdown * queued_work)
    return max(1, math.ceil(safe_seconds * rate.expected_slowdown / rate.safe_slowdown))


def _overloaded_error(request: NewRequest, max_wait: float, retry_after: int) -> UnavailableError:
    limit = f"{max_wait:g} s"
    if request.deadline < usable_share(request.priority) * max_wait:
        limit = f"its deadline of {request.deadline:.3g} s"
    problem = f"the server is too busy to end this request within {limit}"
    return retry_later_error(problem, Reason.OVERLOADED, retry_after)
