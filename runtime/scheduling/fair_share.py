"""Weighted fair queueing: shares a device among API keys, by their weights.

Each key has a virtual clock, which a request moves on by its work over the key's weight. The device's own virtual time
is that of the oldest request in its queue. A key whose clock is far ahead of that has had more than its share.

Stored jobs count together as one more key, with a small weight. So they yield to callers who wait, but never starve.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from .queued_request import NewRequest, QueuedRequest, goes_before

STORED_WEIGHT = 0.05


class VirtualTimes(NamedTuple):
    """Where a request starts and ends on its key's virtual clock."""

    start: float
    finish: float


@dataclass
class FairShare:
    """What one device remembers of the keys that have called it lately. The dicts are by key."""

    virtual_time: float = 0
    clocks: dict[str, float] = field(default_factory=dict)
    weights: dict[str, float] = field(default_factory=dict)
    # A key counts as active until then, even if it was rejected, so that the others leave room for it.
    active_until: dict[str, float] = field(default_factory=dict)

    def update(self, request: NewRequest, queue: list[QueuedRequest], now: float, max_wait: float) -> None:
        """Call this for each new request, before anything else."""
        if queue:
            waiting = [each for each in queue if not each.is_stored] or queue
            self.virtual_time = max(self.virtual_time, min(each.virtual_start for each in waiting))
        else:
            # The time that an idle device gave to one key was taken from no other.
            self.virtual_time, self.clocks = 0, {}
        if not request.is_stored:
            self.weights[request.key] = request.weight
            # Rounded, so that a flood of requests changes this record only once a second.
            self.active_until[request.key] = math.ceil(now) + max_wait
        for key in [key for key, until in self.active_until.items() if until < now]:
            del self.active_until[key], self.weights[key]
            self.clocks.pop(key, None)

    @property
    def is_contended(self) -> bool:
        return len(self.weights) > 1

    def times_of(self, request: NewRequest, queue: list[QueuedRequest], max_wait: float) -> VirtualTimes:
        if request.is_stored:
            start = max([self.virtual_time, *(each.virtual_finish for each in queue if each.is_stored)])
            return VirtualTimes(start, start + request.work / STORED_WEIGHT)
        earliest = self.virtual_time
        if any(each.key != request.key and not each.is_stored for each in queue):
            # A key that has used less than the others has some credit, which lets a short burst of its go first.
            earliest -= self._per_weight(max_wait)
        start = max(earliest, self.clocks.get(request.key, earliest))
        return VirtualTimes(start, start + request.work / request.weight)

    def is_ahead(self, virtual_start: float) -> bool:
        """Whether the key of a request that starts then has already had its share."""
        return virtual_start > self.virtual_time

    def is_over_share(self, times: VirtualTimes, queue_work: float) -> bool:
        """Whether a request lies beyond its key's share of a queue that may hold so much work."""
        lead = times.finish - self.virtual_time
        return self.is_contended and self.is_ahead(times.start) and lead > self._per_weight(queue_work)

    def work_until_within_share(self, times: VirtualTimes, queue_work: float) -> float:
        """How much the device must do, for all keys together, until `is_over_share` no longer holds."""
        lead = min(times.start, times.finish - self._per_weight(queue_work)) - self.virtual_time
        return lead * sum(self.weights.values())

    def evictable_by(
        self, request: NewRequest, times: VirtualTimes, queue: list[QueuedRequest], queue_work: float
    ) -> list[QueuedRequest]:
        """Returns the other keys' requests that may be rejected after all, if the new one finds no room.

        When a key becomes active, those are what the others hold beyond their new shares of a queue that may hold
        `queue_work`. For a key that has been using less than its share, they are all that are ahead of their turn.
        """
        waiting = [each for each in queue if not each.is_stored]
        held: dict[str, float] = {}

        def is_beyond_share(key: str, work: float, weight: float) -> bool:
            is_first = key not in held
            held[key] = held.get(key, 0) + work
            return not is_first and held[key] / weight > self._per_weight(queue_work)

        evictable = [each for each in waiting if is_beyond_share(each.key, each.remaining_work, each.weight)]
        if is_beyond_share(request.key, request.work, request.weight):
            evictable = []
        if not self.is_ahead(times.finish):
            evictable += [each for each in waiting if self.is_ahead(each.virtual_start)]
        return [each for each in evictable if each.key != request.key]

    def may_overtake(self, request: NewRequest, times: VirtualTimes, other: QueuedRequest) -> bool:
        """Whether a request should go before another key's. The usual rule holds among keys within their shares."""
        if self.is_ahead(other.virtual_start):
            return times.finish < other.virtual_finish or not self.is_ahead(times.start)
        return not self.is_ahead(times.start) and goes_before(request.priority, request.work, other)

    def charge(self, request: NewRequest, times: VirtualTimes, max_wait: float) -> None:
        """Moves the key's clock on for a request that has been admitted."""
        if not request.is_stored:
            # Without a bound, requests that were cancelled would count against the key for ever.
            latest = self.virtual_time + (max_wait + request.work) / request.weight
            self.clocks[request.key] = min(times.finish, latest)

    def refund(self, evicted: QueuedRequest) -> None:
        if evicted.key in self.clocks:
            self.clocks[evicted.key] -= evicted.remaining_work / evicted.weight

    def _per_weight(self, work: float) -> float:
        return work / sum(self.weights.values())


def times_for_ordering(request: NewRequest, times: VirtualTimes, queue: list[QueuedRequest]) -> VirtualTimes:
    """A request that overtakes some of its own key's takes the first one's place among the other keys' requests."""
    own = (each for each in queue if each.key == request.key and not each.is_stored)
    overtaken = (each.virtual_finish for each in own if goes_before(request.priority, request.work, each))
    return VirtualTimes(times.start, min([times.finish, *overtaken]))
