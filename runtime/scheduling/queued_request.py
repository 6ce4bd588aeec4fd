"""A request in a device's queue, and the rules for ordering the queue and predicting when each request ends."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ...client.caller import DEFAULT_KEY
from ...client.fields import DEFAULT_PRIORITY

# Stored jobs have this in the queue. It is less urgent than any that a caller can give.
STORED_PRIORITY = 10


class NewRequest(NamedTuple):
    """What admission needs to know of a request. The last three are its Caller's."""

    work: float
    priority: int = DEFAULT_PRIORITY
    # In seconds from now.
    deadline: float = math.inf
    key: str = DEFAULT_KEY
    weight: float = 1
    is_stored: bool = False


class QueuedRequest(NamedTuple):
    """An admitted request. Times are on the monotonic clock, which every process on the machine shares."""

    id: int
    # The queue is sorted by this number. It has gaps, so it is not an index.
    order: int
    priority: int
    arrival: float
    # Admission promised that it would end within this many seconds of its arrival.
    latency_budget: float
    deadline: float | None
    total_work: float
    remaining_work: float
    key: str = DEFAULT_KEY
    # fair_share.py explains these two.
    weight: float = 1
    virtual_finish: float = 0
    has_started: bool = False

    @property
    def is_stored(self) -> bool:
        return self.priority == STORED_PRIORITY

    @property
    def virtual_start(self) -> float:
        """Of the work that it has left."""
        return self.virtual_finish - self.remaining_work / self.weight

    def latest_end(self, priority: int) -> float:
        """The latest end time that a request of that priority may cause by overtaking this one."""
        return self.arrival + usable_share(priority) * self.latency_budget


def usable_share(priority: int) -> float:
    """The share of a latency budget that requests of this priority may fill.

    The rest is headroom for predictions that turn out too low, and for more urgent requests.
    """
    return 0.9 - 0.025 * (priority - 1)


def goes_before(priority: int, work: float, other: QueuedRequest) -> bool:
    """Whether a request should overtake `other`: it is more urgent, or equally urgent and at most half as long.

    Requests of much the same length keep their order, so that their predicted latencies hold.
    """
    return priority < other.priority or (priority == other.priority and 2 * work <= other.remaining_work)


def predict_latency(work: float, work_ahead: float, slowdown: float) -> float:
    """The seconds until a request ends. `slowdown` is one of `ServiceRate`'s."""
    if not work_ahead:
        return work
    # Batching can speed up the queue ahead of a request, but never the request itself.
    return slowdown * work_ahead + max(1, slowdown) * work


def predict_end_times(queue: Iterable[QueuedRequest], now: float, slowdown: float) -> Iterator[float]:
    """Yields the time at which each request in the queue will end."""
    work_ahead = 0.0
    for request in queue:
        yield now + predict_latency(request.remaining_work, work_ahead, slowdown)
        work_ahead += request.remaining_work
