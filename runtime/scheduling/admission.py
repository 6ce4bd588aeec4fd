"""Admission control: decides whether a request is admitted, and where in the queue it goes."""

import math
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from ...client.errors import Reason, UnavailableError, retry_later_error
from ...client.fields import DEFAULT_PRIORITY
from .queued_request import QueuedRequest, goes_before, predict_end_times, predict_latency, usable_share
from .service_rate import ServiceRate

MAX_QUEUE = 2000
# A rejected caller is expected back within this long after the time that it was told to retry at.
_RETURN_SECONDS = 15
# A request counts as being as long as another if it has this share of the other's work.
_SIMILAR_LENGTH = 0.8


class NewRequest(NamedTuple):
    """What admission needs to know of a request."""

    work: float
    priority: int = DEFAULT_PRIORITY
    # In seconds from now.
    deadline: float = math.inf


class Admission(NamedTuple):
    """The decision to admit a request."""

    # Its index in the queue.
    position: int
    latency_budget: float
    predicted_latency: float


@dataclass
class AdmissionController:
    """Admits a request if it is predicted to end in time, and makes no admitted request late.

    Short requests fit into a nearly full queue first, and could starve long ones. So the controller remembers the
    longest request that keeps being rejected, and once that has waited for `max_wait`, it reserves room for it.
    """

    starved_work: float = 0
    starved_priority: int = DEFAULT_PRIORITY
    starved_since: float = 0
    # If that request has not come back by then, it is forgotten.
    starved_until: float = -1

    def decide(
        self, request: NewRequest, queue: list[QueuedRequest], now: float, max_wait: float, rate: ServiceRate
    ) -> Admission:
        """Returns the request's place in the queue, or raises UnavailableError to reject it."""
        if request.work > request.deadline:
            raise UnavailableError(
                f"this request takes about {request.work:.3g} s here, so it would end with its deadline passed; "
                "allow it longer, or ask for fewer steps or pixels",
                Reason.DEADLINE_PASSED,
            )
        if not queue:
            self._record_admitted(request)
            return _admit_to_idle_device(request, max_wait)

        # The work that is ahead of each position, and last of all, the whole queue's.
        work_ahead = [0.0, *accumulate(queued.remaining_work for queued in queue)]
        usable_wait = usable_share(request.priority) * max_wait
        latency_limit = min(request.deadline, usable_wait)
        # The real seconds that a second of work takes on this device, by the pessimistic estimate.
        slowdown = rate.safe_slowdown
        position = _choose_position(request, queue, work_ahead, now, latency_limit, slowdown)
        seconds_too_late = predict_latency(request.work, work_ahead[position], slowdown) - latency_limit
        if self._must_leave_room(request, now, max_wait):
            starved_latency = predict_latency(self.starved_work, work_ahead[-1] + request.work, slowdown)
            seconds_too_late = max(seconds_too_late, starved_latency - usable_wait)
        if seconds_too_late <= 0 and len(queue) < MAX_QUEUE:
            self._record_admitted(request)
            latency = predict_latency(request.work, work_ahead[position], rate.expected_slowdown)
            return Admission(position, min(max_wait, request.deadline), latency)

        retry_after = _seconds_until_room(seconds_too_late, work_ahead[-1], rate)
        if request.deadline >= max_wait and request.work <= usable_wait:
            self._record_rejected(request, now, retry_after)
        raise _overloaded_error(request, max_wait, retry_after)

    def _must_leave_room(self, request: NewRequest, now: float, max_wait: float) -> bool:
        """Whether this request may come in only if the starved one would still fit behind it."""
        return (
            self.starved_since + max_wait < now < self.starved_until
            and request.priority >= self.starved_priority
            and not self._is_as_long_as_starved(request)
        )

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
            self.starved_priority = request.priority
            self.starved_until = math.ceil(now) + retry_after + _RETURN_SECONDS


def _admit_to_idle_device(request: NewRequest, max_wait: float) -> Admission:
    """An idle device takes any request. One that is longer than `max_wait` gets a budget of its own work plus that."""
    latency_budget = max_wait
    if request.work > max_wait:
        latency_budget += request.work / usable_share(DEFAULT_PRIORITY)
    return Admission(0, min(latency_budget, request.deadline), request.work)


def _choose_position(
    request: NewRequest,
    queue: list[QueuedRequest],
    work_ahead: list[float],
    now: float,
    latency_limit: float,
    slowdown: float,
) -> int:
    """Moves the request up from the back, but never past one that it would make late. So nothing waits for ever."""
    end_times = list(predict_end_times(queue, now, slowdown))
    deadline_is_the_limit = request.deadline == latency_limit
    position = len(queue)
    while position:
        other = queue[position - 1]
        latency = predict_latency(request.work, work_ahead[position], slowdown)
        would_miss_deadline = deadline_is_the_limit and latency > latency_limit
        must_hurry = would_miss_deadline and request.priority <= other.priority
        if not (must_hurry or goes_before(request.priority, request.work, other)):
            break
        if end_times[position - 1] + slowdown * request.work > other.latest_end(request.priority):
            break
        position -= 1
    return position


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
