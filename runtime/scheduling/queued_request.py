"""A request's place in its device's queue."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple


class QueuedRequest(NamedTuple):
    """Times are on the monotonic clock, which is the machine's, so that every process agrees on them."""

    id: int
    place: int
    priority: int
    arrival: float
    # The seconds from arrival within which it was told it would end.
    allowance: float
    deadline: float | None
    # The seconds that it would take alone: in all, and from here on.
    total: float
    work: float

    def latest_end(self, priority: int) -> float:
        """How far a request of that priority may push this one back."""
        return self.arrival + usable_share(priority) * self.allowance


def usable_share(priority: int) -> float:
    """Of a wait. The rest is kept for forecasts that fall short, and for more urgent requests."""
    return 0.9 - 0.025 * (priority - 1)


def goes_before(priority: int, total: float, other: QueuedRequest) -> bool:
    """Requests of much the same length keep their order, so that their forecasts hold."""
    return priority < other.priority or (priority == other.priority and 2 * total <= other.work)


def seconds_to_end(work: float, ahead: float, pace: float) -> float:
    return pace * ahead + work * (max(1, pace) if ahead else 1)


def end_times(queue: Iterable[QueuedRequest], now: float, pace: float) -> Iterator[float]:
    ahead = 0.0
    for ticket in queue:
        yield now + seconds_to_end(ticket.work, ahead, pace)
        ahead += ticket.work
