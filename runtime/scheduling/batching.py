"""The batching policy: decides which graph a device runs next, and which jobs share that call."""

import math
from collections.abc import Hashable, Iterable, Iterator
from itertools import chain, islice
from typing import Generic, NamedTuple, Protocol, TypeVar

from .cost_model import CostModel
from .queued_request import QueuedRequest, goes_before, predict_end_times

# A job joins a batch if it adds no more than this share of what a call of its own would take.
_WORTH_BATCHING = 0.8
# One call in this many takes one job more than is predicted to pay off, so that a wrong cost model gets corrected.
_CALLS_BETWEEN_TRIALS = 25
# How long batches stay small after a call ran out of memory.
_OUT_OF_MEMORY_SECONDS = 600


class PendingCall(NamedTuple):
    """One job's part in a call to a graph."""

    graph: str
    batch_size: int
    area: int
    # Jobs with equal keys can share a call, up to `max_jobs` of them.
    batch_key: Hashable
    max_jobs: int

    @property
    def pixels(self) -> int:
        """The pixels in the whole batch, which stand in for the memory that it needs."""
        return self.batch_size * self.area


class Batchable(Protocol):
    """What the policy needs to know of a job."""

    request_id: int
    pending_call: PendingCall
    # Its next call to a denoiser. That is `pending_call` itself once the job has been encoded, and None after its last.
    pending_step: PendingCall | None
    steps_left: int

    @property
    def other_work(self) -> float:
        """The seconds of encoding and decoding that it still needs, beside its steps."""


T = TypeVar("T", bound=Batchable)


class Concurrency(NamedTuple):
    """How many calls may be in flight at once."""

    devices: int = 1
    # On a CPU, up to `max_calls` may overlap, if none has an area above `overlap_area`.
    max_calls: int = 1
    overlap_area: int = 0
    # The limit on `PendingCall.pixels`, in all the calls that overlap.
    max_pixels: float = math.inf


class _Candidate(NamedTuple):
    """What is known of a job that waits for its next call."""

    request: QueuedRequest
    # How long all the requests ahead of it can be delayed, and still end in time.
    slack: float


class BatchingPolicy(Generic[T]):
    """Continuous batching: the first job in the queue runs until it is done, and others join it at any step.

    A job joins only if that is faster than running it alone, and makes no request late. The text encoder and the VAE
    run between steps: a job is encoded when it is first picked for a step, and decoded right after its last.
    """

    def __init__(self, costs: dict[str, CostModel], concurrency: Concurrency) -> None:
        self._costs = costs
        self._concurrency = concurrency
        # By their request's id.
        self._jobs: dict[int, list[T]] = {}
        # Requests that are done here but still in the queue, where they would be mistaken for another pipeline's.
        self._leaving: set[int] = set()
        self._batches_in_flight: list[list[T]] = []
        self._running: set[T] = set()
        self._steps_chosen = 0
        # The lower limit that holds for a while after a call ran out of memory.
        self._reduced_max_pixels = math.inf
        self._reduced_until = -math.inf

    def add(self, job: T) -> None:
        self._jobs.setdefault(job.request_id, []).append(job)

    def remove(self, job: T) -> None:
        if job in self._jobs.get(job.request_id, ()):
            self._jobs[job.request_id].remove(job)
            if not self._jobs[job.request_id]:
                del self._jobs[job.request_id]
                self._leaving.add(job.request_id)

    @property
    def has_waiting_jobs(self) -> bool:
        return any(job not in self._running for jobs in self._jobs.values() for job in jobs)

    @property
    def may_start_another_call(self) -> bool:
        max_calls = max(self._concurrency.devices, self._concurrency.max_calls)
        return len(self._batches_in_flight) < max_calls and self.has_waiting_jobs

    @property
    def device_share(self) -> float:
        """How much of a device each call in flight has. It is under 1 while calls overlap on a CPU."""
        return self._concurrency.devices / max(self._concurrency.devices, len(self._batches_in_flight))

    def take_batch(self, queue: list[QueuedRequest], now: float, slowdown: float = 1) -> list[T]:
        """Returns the jobs whose `pending_call` is made next, as one call, or an empty list if none should start.

        `queue` has the device's requests that have reached a worker, those of other pipelines included.
        """
        batch = self._batch_without_steps(now) or self._batch_from_queue(queue, now, slowdown)
        if batch:
            self._batches_in_flight.append(batch)
            self._running.update(batch)
        return batch

    def end_call(self, batch: list[T]) -> None:
        self._batches_in_flight.remove(batch)
        self._running.difference_update(batch)

    def reduce_batch_size(self, batch: list[T], now: float) -> None:
        """Halves what the device is given, for a while. Call it before `end_call`, for one that ran out of memory."""
        pixels = _pixels_in(batch)
        if self._concurrency.max_calls > self._concurrency.devices:
            # Calls that overlap share one memory.
            pixels = sum(map(_pixels_in, self._batches_in_flight))
        # The text encoder's calls have no area, and say nothing of how many images fit.
        if pixels:
            self._reduced_max_pixels = min(self._max_pixels(now), pixels / 2)
            self._reduced_until = now + _OUT_OF_MEMORY_SECONDS

    def _batch_without_steps(self, now: float) -> list[T]:
        """Jobs that have no steps left go first, since each holds memory and is about to be answered."""
        ready = [job for jobs in self._jobs.values() for job in jobs if not (job.pending_step or job in self._running)]
        if not ready or self._pixels_available(ready[0].pending_call, now) is None:
            return []
        return _jobs_that_share(ready[0].pending_call, ready)

    def _batch_from_queue(self, queue: list[QueuedRequest], now: float, slowdown: float) -> list[T]:
        """The next denoising step, or the encoding that one of its jobs needs first."""
        if self._leaving:
            self._leaving &= {request.id for request in queue} - self._jobs.keys()
        queue = [each for each in queue if each.id not in self._leaving and now < (each.deadline or math.inf)]
        if not queue or queue[0].id not in self._jobs:
            # If there is a queue, it is another pipeline's turn.
            return []
        batch = self._choose_step(queue, now, slowdown)
        unencoded = next((job for job in batch if job.pending_call is not job.pending_step), None)
        if unencoded is None:
            return batch
        # The prompts that have arrived meanwhile are encoded in the same call.
        others = (job for job, _ in self._waiting(queue, now, slowdown) if job is not unencoded)
        return _jobs_that_share(unencoded.pending_call, chain([unencoded], others))

    def _choose_step(self, queue: list[QueuedRequest], now: float, slowdown: float) -> list[T]:
        """Returns the jobs that should make the next step together, whether or not they have been encoded."""
        waiting = ((job, candidate) for job, candidate in self._waiting(queue, now, slowdown) if job.pending_step)
        leader, first = next(waiting, (None, None))
        if not (leader and first and leader.pending_step):
            return []
        graph, batch_size, area, batch_key, _ = leader.pending_step
        max_pixels = self._pixels_available(leader.pending_step, now)
        if max_pixels is None:
            return []
        max_jobs = self._max_jobs_in_step(leader.pending_step, queue)
        self._steps_chosen += 1
        is_trial = self._steps_chosen % _CALLS_BETWEEN_TRIALS == 0
        batch, cost = [leader], self._costs[graph]
        delay = 0.0
        for job, (request, slack) in waiting:
            if len(batch) == max_jobs:
                break
            step = job.pending_step
            if not step or step.batch_key != batch_key:
                continue
            # A request that has overtaken others is not slowed down by them.
            if goes_before(first.request.priority, first.request.total_work, request):
                continue
            new_batch_size = batch_size + step.batch_size
            added_seconds = cost.seconds(new_batch_size, area) - cost.seconds(batch_size, area)
            new_delay = delay + slowdown * (added_seconds * min(job.steps_left, leader.steps_left) + job.other_work)
            pays_off = added_seconds <= _WORTH_BATCHING * cost.seconds(step.batch_size, area)
            if (pays_off or is_trial) and new_delay <= slack and new_batch_size * area <= max_pixels:
                batch.append(job)
                batch_size, delay = new_batch_size, new_delay
                is_trial = is_trial and pays_off
        return batch

    def _max_jobs_in_step(self, step: PendingCall, queue: list[QueuedRequest]) -> int:
        """A call takes no more than its share of the jobs, or one thread would batch while the others stood idle."""
        concurrent_calls = self._concurrency.devices
        if step.area <= self._concurrency.overlap_area:
            concurrent_calls = max(concurrent_calls, self._concurrency.max_calls)
        queued_jobs = sum(len(self._jobs.get(request.id, ())) for request in queue)
        return min(step.max_jobs, math.ceil(queued_jobs / concurrent_calls))

    def _pixels_available(self, call: PendingCall, now: float) -> float | None:
        """How many pixels a batch led by this call may hold, or None if it can't start beside the calls in flight."""
        in_flight, concurrency = self._batches_in_flight, self._concurrency
        if len(in_flight) < concurrency.devices:
            return self._max_pixels(now)
        available = self._max_pixels(now) - sum(map(_pixels_in, in_flight))
        largest_area = max(call.area, *(batch[0].pending_call.area for batch in in_flight))
        may_overlap = len(in_flight) < concurrency.max_calls and largest_area <= concurrency.overlap_area
        if may_overlap and call.pixels <= available:
            return available
        return None

    def _max_pixels(self, now: float) -> float:
        if now < self._reduced_until:
            return self._reduced_max_pixels
        return self._concurrency.max_pixels

    def _waiting(self, queue: list[QueuedRequest], now: float, slowdown: float) -> Iterator[tuple[T, _Candidate]]:
        """Yields each job that is not running, in the queue's order."""
        slack = math.inf
        for request, end_time in zip(queue, predict_end_times(queue, now, slowdown), strict=True):
            for job in self._jobs.get(request.id, ()):
                if job not in self._running:
                    yield job, _Candidate(request, slack)
            slack = min(slack, request.latest_end(priority=1) - end_time)


def _jobs_that_share(call: PendingCall, jobs: Iterable[T]) -> list[T]:
    """The first of these jobs that can be batched into this call, as many as it takes."""
    return list(islice((job for job in jobs if job.pending_call.batch_key == call.batch_key), call.max_jobs))


def _pixels_in(batch: list[T]) -> int:
    return sum(job.pending_call.pixels for job in batch)
