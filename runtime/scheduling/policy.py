"""Who is in the next call to the UNet."""

import math
from collections.abc import Hashable, Iterator
from typing import Generic, NamedTuple, Protocol, TypeVar

from ...pipeline.batches import SECONDS_OF_CAUTION
from .costs import Cost
from .tickets import Ticket, end_times, goes_before

# A picture joins a batch if it adds no more than this share of what a call of its own would take.
_WORTH_BATCHING = 0.8
# One call in so many is batched though that is not expected to pay, so that a wrong cost is found out.
_CALLS_BETWEEN_TRIALS = 25


class Batchable(Protocol):
    ticket: int
    batch_key: Hashable
    graph: str
    rows: int
    area: int
    # How many like it fit in one call.
    capacity: int

    @property
    def steps_left(self) -> int: ...


T = TypeVar("T", bound=Batchable)


class Lanes(NamedTuple):
    """How many calls may be in flight."""

    devices: int = 1
    # On a CPU, further calls may overlap, if each is of at most `overlap_area` and together they fit in `room`.
    most: int = 1
    overlap_area: int = 0
    # In rows x pixels.
    room: float = math.inf


class Policy(Generic[T]):
    """The first picture in the queue runs until it is done. Others join it where that pays, and makes no one late."""

    def __init__(self, costs: dict[str, Cost], lanes: Lanes) -> None:
        self._costs = costs
        self._lanes = lanes
        self._jobs: dict[int, list[T]] = {}
        # Tickets that are done here but still in the queue, where they would pass for another pipeline's.
        self._leaving: set[int] = set()
        self._calls: list[list[T]] = []
        self._calls_made = 0
        self._smaller_room, self._cautious_until = math.inf, -math.inf

    def add(self, job: T) -> None:
        self._jobs.setdefault(job.ticket, []).append(job)

    def remove(self, job: T) -> None:
        if job in self._jobs.get(job.ticket, ()):
            self._jobs[job.ticket].remove(job)
            if not self._jobs[job.ticket]:
                del self._jobs[job.ticket]
                self._leaving.add(job.ticket)

    @property
    def has_waiting(self) -> bool:
        running = {job for call in self._calls for job in call}
        return any(job not in running for jobs in self._jobs.values() for job in jobs)

    def take_batch(self, queue: list[Ticket], now: float, pace: float = 1) -> list[T]:
        """Empty if no call should start. `queue` has the device's requests that need the UNet, of every pipeline."""
        self._leaving &= {ticket.id for ticket in queue} - self._jobs.keys()
        queue = [ticket for ticket in queue if ticket.id not in self._leaving and now < (ticket.deadline or math.inf)]
        if not queue or queue[0].id not in self._jobs:
            return []
        waiting = self._waiting(queue, now, pace)
        first, leader, _ = next(waiting, (None, None, None))
        if first is None or leader is None:
            return []
        room = self._room(now)
        overlaps = leader.area <= self._lanes.overlap_area
        if len(self._calls) >= self._lanes.devices:
            room -= sum(map(_load, self._calls))
            all_small = overlaps and all(call[0].area <= self._lanes.overlap_area for call in self._calls)
            if len(self._calls) >= self._lanes.most or not all_small or _load([leader]) > room:
                return []
        # A lane takes no more than its share, or one would batch while the others stood idle.
        lanes = max(self._lanes.devices, self._lanes.most if overlaps else 1)
        most = min(leader.capacity, math.ceil(sum(len(self._jobs.get(ticket.id, ())) for ticket in queue) / lanes))

        self._calls_made += 1
        is_trial = self._calls_made % _CALLS_BETWEEN_TRIALS == 0
        batch, rows, delay, cost = [leader], leader.rows, 0.0, self._costs[leader.graph]
        for ticket, job, slack in waiting:
            if len(batch) == most:
                break
            if job.batch_key != leader.batch_key or goes_before(first.priority, first.total, ticket):
                continue
            added = cost.seconds(rows + job.rows, job.area) - cost.seconds(rows, job.area)
            longer = delay + pace * added * min(job.steps_left, leader.steps_left)
            pays = added <= _WORTH_BATCHING * cost.seconds(job.rows, job.area)
            if (pays or (is_trial and len(batch) == 1)) and longer <= slack and (rows + job.rows) * job.area <= room:
                batch, rows, delay = [*batch, job], rows + job.rows, longer
        self._calls.append(batch)
        return batch

    def end_call(self, batch: list[T]) -> None:
        self._calls.remove(batch)

    def shrink(self, batch: list[T], now: float) -> None:
        """After this call ran out of memory, and before `end_call`: halves what the device is given, for a while."""
        together = self._calls if self._lanes.most > self._lanes.devices else [batch]
        self._smaller_room = min(self._room(now), sum(map(_load, together)) / 2)
        self._cautious_until = now + SECONDS_OF_CAUTION

    def _room(self, now: float) -> float:
        return self._smaller_room if now < self._cautious_until else self._lanes.room

    def _waiting(self, queue: list[Ticket], now: float, pace: float) -> Iterator[tuple[Ticket, T, float]]:
        """Each picture that is not running, with the seconds that all the requests before it can spare."""
        running = {job for call in self._calls for job in call}
        slack = math.inf
        for ticket, end in zip(queue, end_times(queue, now, pace), strict=True):
            yield from ((ticket, job, slack) for job in self._jobs.get(ticket.id, ()) if job not in running)
            slack = min(slack, ticket.latest_end(priority=1) - end)


def _load(batch: list[T]) -> int:
    return sum(job.rows * job.area for job in batch)
