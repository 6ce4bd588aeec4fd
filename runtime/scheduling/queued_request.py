"""A request in a device's queue, and the rules for ordering the queue and predicting when each request ends."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple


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
