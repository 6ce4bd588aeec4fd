"""The loop that feeds a device. It forms a batch afresh for every call: continuous batching."""

import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass

import torch

from ...pipeline.calls import run_batch
from ...pipeline.engines import DeviceFaultError, Engine, OutOfMemoryError, Tensors, is_out_of_memory
from ...pipeline.engines.device import Device, Timer
from ..monitoring.counters import Counters
from ..scheduling.batching import BatchingPolicy, Concurrency
from ..scheduling.cost_model import CostModel, Measurement
from ..scheduling.queued_request import QueuedRequest
from .active_job import DENOISE, ActiveJob

# Nothing wakes a lane when another pipeline's turn ends.
_POLL_SECONDS = 0.01
# A call has hung once it has taken both of these: so long, and so many times what was predicted.
_STUCK_SECONDS, _STUCK_FACTOR = 120, 30


@dataclass
class _QueuedCall:
    """One that the device has been given, and may not have ended."""

    graph: str
    phase: str
    area: int
    # The rows of each job in it.
    batch_size: dict[ActiveJob, int]
    # Those whose last call it is.
    ending: list[ActiveJob]
    timer: Timer
    was_crowded: bool


class StepLoop:
    """A thread for each lane. A GPU has one lane, which queues a call while the last is still running."""

    def __init__(
        self,
        engines: Mapping[str, Engine],
        device: Device,
        costs: dict[str, CostModel],
        lanes: Concurrency,
        read_queue: Callable[[], tuple[list[QueuedRequest], float]],
        tally: Counters,
    ) -> None:
        """`read_queue` gives the tickets and the pace."""
        self._engines, self._device, self._costs = engines, device, costs
        self._read_queue, self._tally = read_queue, tally
        self._policy: BatchingPolicy[ActiveJob] = BatchingPolicy(costs, lanes)
        self._saved_seconds = 0.0
        # Set it while other requests may be using the device.
        self.is_crowded = False
        # The error that the device's fault first showed in.
        self.fault: Exception | None = None
        self._is_closed = False
        # By lane, while it has calls on the device: when they will count as hung.
        self._stuck_at: dict[int, float] = {}
        # Guards the policy, the costs and the jobs' results.
        self._changed = threading.Condition()
        count = max(lanes.devices, lanes.most)
        self._threads = [threading.Thread(target=self._run_lane, name="step-loop", daemon=True) for _ in range(count)]
        for thread in self._threads:
            thread.start()

    @property
    def is_stuck(self) -> bool:
        return any(when < time.monotonic() for when in list(self._stuck_at.values()))

    def add(self, *jobs: ActiveJob) -> None:
        """Each one's `ended` gets its result."""
        with self._changed:
            for job in jobs:
                self._policy.add(job)
            self._changed.notify()

    def remove(self, job: ActiveJob) -> None:
        with self._changed:
            self._policy.remove(job)

    def close(self) -> None:
        """Returns once the calls that are being made have ended."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()

    def take_estimates(self) -> tuple[dict[str, CostModel], float]:
        """The costs as learned so far, and the seconds that batches have saved since the last call."""
        with self._changed:
            saved, self._saved_seconds = self._saved_seconds, 0
            return deepcopy(self._costs), saved

    @torch.inference_mode()
    def _run_lane(self) -> None:
        self._device.activate()
        queued: deque[_QueuedCall] = deque()
        while not self._is_closed:
            batch = self._next_batch(may_wait=not queued)
            self._expect(batch, queued)
            if batch and (call := self._enqueue(batch)):
                queued.append(call)
            # With nothing more to queue, there is no reason to stay ahead.
            if len(queued) > (self._device.calls_ahead if batch else 0):
                self._settle(queued.popleft())
            del self._stuck_at[threading.get_ident()]
            # Or an idle lane would keep its last jobs' tensors.
            batch, call = [], None

    def _expect(self, batch: list[ActiveJob], queued: deque[_QueuedCall]) -> None:
        calls = [(call.graph, sum(call.batch_size.values()), call.area) for call in queued]
        calls += [(job.next_call.graph, job.next_call.batch_size, job.next_call.area) for job in batch]
        predicted = sum(self._costs[graph].seconds(batch_size, area) for graph, batch_size, area in calls)
        self._stuck_at[threading.get_ident()] = time.monotonic() + max(_STUCK_SECONDS, _STUCK_FACTOR * predicted)

    def _next_batch(self, may_wait: bool) -> list[ActiveJob]:
        with self._changed:
            while not self._is_closed:
                if self._policy.has_waiting:
                    queue, pace = self._read_queue()
                    if batch := self._policy.take_batch(queue, time.monotonic(), pace):
                        if self._policy.has_room_for_another:
                            self._changed.notify()
                        return batch
                if not may_wait:
                    break
                self._changed.wait(_POLL_SECONDS if self._policy.has_waiting else None)
            return []

    def _enqueue(self, batch: list[ActiveJob]) -> _QueuedCall | None:
        """Gives the device one call, and each job's own work up to its next. On a GPU, none of it is waited for."""
        leader, phase, was_crowded = batch[0].next_call, batch[0].phase, self.is_crowded
        batch_size = {job: job.next_call.batch_size for job in batch}
        for job in batch:
            job.has_started |= phase == DENOISE
        self._tally.start_call(leader.graph)
        try:
            timer = self._device.start_timer()
            calls = [job.sequence.next_call for job in batch if job.sequence.next_call]
            failures = self._advance(batch, run_batch(self._engines[leader.graph], calls), leader.graph)
            timer.stop()
        except Exception as error:
            self._tally.end_call(leader.graph)
            self._fail_call(batch, self._explain(error, leader.graph))
            return None
        ending = [job for job in batch if not job.sequence.next_call]
        with self._changed:
            self._policy.end_call(batch)
            for job in batch:
                job.has_run_out_of_memory_alone = False
                if job in failures:
                    self._fail(job, failures[job])
                elif job in ending:
                    self._policy.remove(job)
                else:
                    job.look_ahead()
        return _QueuedCall(leader.graph, phase, leader.area, batch_size, ending, timer, was_crowded)

    def _advance(self, batch: list[ActiveJob], outputs: list[Tensors], graph: str) -> dict[ActiveJob, Exception]:
        """One job's failure leaves the others in its batch to go on."""
        failures = {}
        for job, own in zip(batch, outputs, strict=True):
            try:
                job.sequence.advance(own)
            except Exception as error:
                failures[job] = self._explain(error, graph)
        return failures

    def _settle(self, call: _QueuedCall) -> None:
        """Waits for the device to end the call, learns from its time, and answers the jobs that it ended."""
        try:
            seconds = call.timer.wait()
        except Exception as error:
            with self._changed:
                for job in call.batch_size:
                    self._fail(job, self._explain(error, call.graph))
            return
        finally:
            self._tally.end_call(call.graph)
        if call.phase == DENOISE:
            self._tally.add("unet_calls", sum(call.batch_size.values()))
        with self._changed:
            self._learn(call, seconds)
            for job in call.ending:
                try:
                    job.ended.set_result(job.sequence.result())
                except Exception as error:
                    self._fail(job, error)

    def _learn(self, call: _QueuedCall, seconds: float) -> None:
        batch_size, cost = sum(call.batch_size.values()), self._costs[call.graph]
        if len(call.batch_size) > 1:
            apart = sum(cost.seconds(own, call.area) for own in call.batch_size.values())
            self._saved_seconds += max(0, apart - cost.seconds(batch_size, call.area))
        cost.learn(Measurement(batch_size, call.area, max(seconds, 1e-6)), call.was_crowded or self.is_crowded)
        for job in call.batch_size:
            job.seconds[call.phase] += seconds
            if call.phase == DENOISE:
                job.rows_in_steps += batch_size

    def _explain(self, error: Exception, graph: str) -> Exception:
        """The error as its jobs' callers should get it."""
        if self._device.has_faulted():
            self.fault = self.fault or error
            return DeviceFaultError()
        if is_out_of_memory(error):
            self._tally.add("out_of_memory", graph)
            return OutOfMemoryError(graph)
        return error

    def _fail_call(self, batch: list[ActiveJob], error: Exception) -> None:
        """For lack of memory it is tried again smaller. A lone job gets one more try, as others may have held some."""
        lacks_memory = isinstance(error, OutOfMemoryError)
        if lacks_memory:
            self._device.release_memory()
        with self._changed:
            if lacks_memory:
                self._policy.shrink(batch, time.monotonic())
            self._policy.end_call(batch)
            for job in batch:
                if lacks_memory and not job.has_run_out_of_memory_alone:
                    job.has_run_out_of_memory_alone = len(batch) == 1
                else:
                    self._fail(job, error)

    def _fail(self, job: ActiveJob, error: Exception) -> None:
        self._policy.remove(job)
        if not job.ended.done():
            job.ended.set_exception(error)
