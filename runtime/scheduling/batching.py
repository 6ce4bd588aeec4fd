"""Which call a device makes next, and who is in it."""

import math
from collections.abc import Hashable, Iterable, Iterator
from itertools import chain, islice
from typing import Generic, NamedTuple, Protocol, TypeVar

from .cost_model import CostModel
from .queued_request import QueuedRequest, end_times, goes_before

# A picture joins a batch if it adds no more than this share of what a call of its own would take.
_WORTH_BATCHING = 0.8
# One call in so many takes one picture more than is expected to pay, so that a wrong cost is found out.
_CALLS_BETWEEN_TRIALS = 25
# How long calls stay small after one ran out of memory.
_SECONDS_OF_CAUTION = 600


class PendingCall(NamedTuple):
    """One job's part in a call to a graph."""

    graph: str
    batch_size: int
    area: int
    # Jobs with equal keys can share a call, up to `capacity` of them.
    batch_key: Hashable
    capacity: int


class Batchable(Protocol):
    ticket: int
    next_call: PendingCall
    # Its next call to a denoiser: `next_call` itself once it has been encoded, and None after its last step.
    next_step: PendingCall | None
    steps_left: int

    @property
    def other_seconds(self) -> float:
        """What is left of its work beside its steps."""


T = TypeVar("T", bound=Batchable)


class Concurrency(NamedTuple):
    """How many calls may be in flight."""

    devices: int = 1
    # On a CPU, further calls may overlap, if each is of at most `overlap_area` and together they fit in `room`.
    most: int = 1
    overlap_area: int = 0
    # In rows x pixels.
    room: float = math.inf


class BatchingPolicy(Generic[T]):
    """The first picture in the queue runs until it is done. Others join it where that pays, and makes no one late.

    The text encoder and the VAE take turns with the steps. A picture is encoded when it is picked for a step, and
    decoded as soon as it has made its last.
    """

    def __init__(self, costs: dict[str, CostModel], lanes: Concurrency) -> None:
        self._costs = costs
        self._lanes = lanes
        self._jobs: dict[int, list[T]] = {}
        # Tickets that are done here but still in the queue, where they would pass for another pipeline's.
        self._leaving: set[int] = set()
        self._calls: list[list[T]] = []
        self._running: set[T] = set()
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
        return any(job not in self._running for jobs in self._jobs.values() for job in jobs)

    @property
    def has_room_for_another(self) -> bool:
        return len(self._calls) < max(self._lanes.devices, self._lanes.most) and self.has_waiting

    def take_batch(self, queue: list[QueuedRequest], now: float, pace: float = 1) -> list[T]:
        """The jobs whose `next_call` is made next, together. Empty if no call should start.

        `queue` has the device's requests that are with a worker, of every pipeline.
        """
        batch = self._past_their_steps(now) or self._next_in_queue(queue, now, pace)
        if batch:
            self._calls.append(batch)
            self._running.update(batch)
        return batch

    def end_call(self, batch: list[T]) -> None:
        self._calls.remove(batch)
        self._running.difference_update(batch)

    def shrink(self, batch: list[T], now: float) -> None:
        """After this call ran out of memory, and before `end_call`: halves what the device is given, for a while."""
        together = self._calls if self._lanes.most > self._lanes.devices else [batch]
        # The text encoder's calls have no area, and say nothing of how many pictures fit.
        if load := sum(map(_load, together)):
            self._smaller_room = min(self._room(now), load / 2)
            self._cautious_until = now + _SECONDS_OF_CAUTION

    def _past_their_steps(self, now: float) -> list[T]:
        """They go first, since each holds memory and is about to be answered."""
        ready = [job for jobs in self._jobs.values() for job in jobs if not (job.next_step or job in self._running)]
        if not ready or self._room_for(ready[0].next_call, now) is None:
            return []
        return _sharing(ready[0].next_call, ready)

    def _next_in_queue(self, queue: list[QueuedRequest], now: float, pace: float) -> list[T]:
        if self._leaving:
            self._leaving &= {ticket.id for ticket in queue} - self._jobs.keys()
        queue = [ticket for ticket in queue if ticket.id not in self._leaving and now < (ticket.deadline or math.inf)]
        if not queue or queue[0].id not in self._jobs:
            return []
        batch = self._choose_step(queue, now, pace)
        unready = next((job for job in batch if job.next_call is not job.next_step), None)
        if unready is None:
            return batch
        # The prompts that have arrived meanwhile are encoded in the same call.
        others = (job for _, job, _ in self._waiting(queue, now, pace) if job is not unready)
        return _sharing(unready.next_call, chain([unready], others))

    def _choose_step(self, queue: list[QueuedRequest], now: float, pace: float) -> list[T]:
        """The pictures that should make the next step together, whether or not they have been encoded."""
        waiting = ((ticket, job, slack) for ticket, job, slack in self._waiting(queue, now, pace) if job.next_step)
        first, leader, _ = next(waiting, (None, None, None))
        if first is None or leader is None or leader.next_step is None:
            return []
        graph, batch_size, area, batch_key, capacity = leader.next_step
        if (room := self._room_for(leader.next_step, now)) is None:
            return []
        # A lane takes no more than its share, or one would batch while the others stood idle.
        lanes = max(self._lanes.devices, self._lanes.most if area <= self._lanes.overlap_area else 1)
        most = min(capacity, math.ceil(sum(len(self._jobs.get(ticket.id, ())) for ticket in queue) / lanes))

        self._calls_made += 1
        is_trial = self._calls_made % _CALLS_BETWEEN_TRIALS == 0
        batch, delay, cost = [leader], 0.0, self._costs[graph]
        for ticket, job, slack in waiting:
            if len(batch) == most:
                break
            step = job.next_step
            if not step or step.batch_key != batch_key or goes_before(first.priority, first.total, ticket):
                continue
            added = cost.seconds(batch_size + step.batch_size, area) - cost.seconds(batch_size, area)
            longer = delay + pace * (added * min(job.steps_left, leader.steps_left) + job.other_seconds)
            pays = added <= _WORTH_BATCHING * cost.seconds(step.batch_size, area)
            if (pays or is_trial) and longer <= slack and (batch_size + step.batch_size) * area <= room:
                batch, batch_size, delay = [*batch, job], batch_size + step.batch_size, longer
                is_trial = is_trial and pays
        return batch

    def _room_for(self, call: PendingCall, now: float) -> float | None:
        """The rows x pixels that a batch led by this may hold, or None if it can't start beside the calls in flight."""
        room = self._room(now)
        if len(self._calls) < self._lanes.devices:
            return room
        room -= sum(map(_load, self._calls))
        largest = max(call.area, *(batch[0].next_call.area for batch in self._calls))
        if (
            len(self._calls) >= self._lanes.most
            or largest > self._lanes.overlap_area
            or call.batch_size * call.area > room
        ):
            return None
        return room

    def _room(self, now: float) -> float:
        return self._smaller_room if now < self._cautious_until else self._lanes.room

    def _waiting(self, queue: list[QueuedRequest], now: float, pace: float) -> Iterator[tuple[QueuedRequest, T, float]]:
        """Each picture that is not running, with the seconds that all the requests before it can spare."""
        slack = math.inf
        for ticket, end in zip(queue, end_times(queue, now, pace), strict=True):
            yield from ((ticket, job, slack) for job in self._jobs.get(ticket.id, ()) if job not in self._running)
            slack = min(slack, ticket.latest_end(priority=1) - end)


def _sharing(call: PendingCall, jobs: Iterable[T]) -> list[T]:
    return list(islice((job for job in jobs if job.next_call.batch_key == call.batch_key), call.capacity))


def _load(batch: list[T]) -> int:
    return sum(job.next_call.batch_size * job.next_call.area for job in batch)
