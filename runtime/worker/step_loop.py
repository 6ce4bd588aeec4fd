"""The loop that runs a worker's graph calls. It forms a batch afresh for each call: continuous batching."""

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
from ...pipeline.previews import PreviewPixels
from ..monitoring.counters import Counters
from ..scheduling.batching import BatchingPolicy, Concurrency, PendingCall
from ..scheduling.cost_model import CostModel, Measurement
from ..scheduling.queued_request import QueuedRequest
from .active_job import DENOISE, ActiveJob

# Returns the head of the device's queue, and `ServiceRate.safe_slowdown`.
ReadQueue = Callable[[], tuple[list[QueuedRequest], float]]

# Nothing wakes a thread when another pipeline has finished with the device, so it looks this often.
_POLL_SECONDS = 0.01
# A call has hung once it has taken both this long and this many times what was predicted.
_STUCK_SECONDS = 120
_STUCK_FACTOR = 30


@dataclass
class _LaunchedCall:
    """A call that the device has been given, and may not have finished."""

    graph: str
    phase: str
    area: int
    # Each job's part of the batch.
    batch_sizes: dict[ActiveJob, int]
    # The jobs whose last call it is.
    ending: list[ActiveJob]
    previews: dict[ActiveJob, PreviewPixels]
    timer: Timer
    was_contended: bool
    device_share: float

    @property
    def batch_size(self) -> int:
        return sum(self.batch_sizes.values())


class StepLoop:
    """Asks the batching policy for a batch, runs it, and repeats; `_run` is that loop.

    It has a thread for each call that may be in flight. A GPU has one thread, which launches the next call while the
    last is still running.
    """

    def __init__(
        self,
        engines: Mapping[str, Engine],
        device: Device,
        costs: dict[str, CostModel],
        concurrency: Concurrency,
        read_queue: ReadQueue,
        counters: Counters,
        set_up_thread: Callable[[], None],
    ) -> None:
        self._set_up_thread = set_up_thread
        self._engines = engines
        self._device = device
        self._costs = costs
        self._read_queue = read_queue
        self._counters = counters
        self._policy: BatchingPolicy[ActiveJob] = BatchingPolicy(costs, concurrency)
        self._saved_work = 0.0
        # Set this while other requests may be using the device, so that the cost models allow for it.
        self.is_contended = False
        # The first error in which a fault of the device showed.
        self.fault: Exception | None = None
        self._is_closed = False
        # For each thread that has calls on the device: the time at which they will count as hung.
        self._stuck_at: dict[int, float] = {}
        # Guards the policy, the cost models and the jobs' results.
        self._changed = threading.Condition()
        count = max(concurrency.devices, concurrency.max_calls)
        self._threads = [threading.Thread(target=self._run, name="step-loop", daemon=True) for _ in range(count)]
        for thread in self._threads:
            thread.start()

    @property
    def is_stuck(self) -> bool:
        return any(when < time.monotonic() for when in list(self._stuck_at.values()))

    def add(self, *jobs: ActiveJob) -> None:
        """Starts running these jobs. Each one's `result` is set when it ends."""
        with self._changed:
            for job in jobs:
                self._policy.add(job)
            self._changed.notify()

    def remove(self, job: ActiveJob) -> None:
        with self._changed:
            self._policy.remove(job)

    def close(self) -> None:
        """Stops the loop, and returns once the calls that are being made have ended."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()

    def take_estimates(self) -> tuple[dict[str, CostModel], float]:
        """Returns the cost models as learned so far, and the seconds that batching has saved since the last call."""
        with self._changed:
            saved_work, self._saved_work = self._saved_work, 0
            return deepcopy(self._costs), saved_work

    @torch.inference_mode()
    def _run(self) -> None:
        self._set_up_thread()
        launched: deque[_LaunchedCall] = deque()
        while not self._is_closed:
            batch = self._next_batch(may_wait=not launched)
            self._set_hang_time(batch, launched)
            if batch and (call := self._launch(batch)):
                launched.append(call)
            # With nothing more to launch, there is no reason to stay ahead of the device.
            if len(launched) > self._device.calls_ahead or (launched and not batch):
                self._complete(launched.popleft())
            del self._stuck_at[threading.get_ident()]
            # Or an idle thread would keep its last jobs' tensors.
            batch, call = [], None

    def _next_batch(self, may_wait: bool) -> list[ActiveJob]:
        with self._changed:
            while not self._is_closed:
                if self._policy.has_waiting_jobs:
                    queue, slowdown = self._read_queue()
                    if batch := self._policy.take_batch(queue, time.monotonic(), slowdown):
                        if self._policy.may_start_another_call:
                            self._changed.notify()
                        return batch
                if not may_wait:
                    break
                self._changed.wait(_POLL_SECONDS if self._policy.has_waiting_jobs else None)
            return []

    def _set_hang_time(self, batch: list[ActiveJob], launched: deque[_LaunchedCall]) -> None:
        calls: list[_LaunchedCall | PendingCall] = [*launched, *(job.pending_call for job in batch)]
        predicted = sum(self._costs[call.graph].seconds(call.batch_size, call.area) for call in calls)
        self._stuck_at[threading.get_ident()] = time.monotonic() + max(_STUCK_SECONDS, _STUCK_FACTOR * predicted)

    def _launch(self, batch: list[ActiveJob]) -> _LaunchedCall | None:
        """Runs one call for the batch, and then each job's own work up to its next call, such as its scheduler's step.

        On a GPU all of that is only queued. Returns None if the call failed.
        """
        graph, area, phase = batch[0].pending_call.graph, batch[0].pending_call.area, batch[0].phase
        was_contended = self.is_contended
        batch_sizes = {job: job.pending_call.batch_size for job in batch}
        if phase == DENOISE:
            for job in batch:
                job.has_started_denoising = True
        self._counters.start_call(graph)
        try:
            timer = self._device.start_timer()
            calls = [job.sequence.next_call for job in batch if job.sequence.next_call]
            outputs = run_batch(self._engines[graph], calls)
            failures = self._advance(batch, outputs, graph)
            timer.stop()
        except Exception as error:
            self._counters.end_call(graph)
            self._fail_call(batch, self._classify(error, graph))
            return None
        ending = [job for job in batch if not job.sequence.next_call]
        previews = {job: preview for job in batch if (preview := job.take_preview())}
        device_share = self._policy.device_share
        self._return_to_policy(batch, failures)
        return _LaunchedCall(graph, phase, area, batch_sizes, ending, previews, timer, was_contended, device_share)

    def _advance(self, batch: list[ActiveJob], outputs: list[Tensors], graph: str) -> dict[ActiveJob, Exception]:
        """Resumes each job's generator with its outputs. After a denoiser call, that runs `Sampler.advance`.

        Returns the errors, since one job's failure leaves the rest of its batch alone.
        """
        failures = {}
        for job, own_outputs in zip(batch, outputs, strict=True):
            try:
                job.sequence.advance(own_outputs)
            except Exception as error:
                failures[job] = self._classify(error, graph)
        return failures

    def _return_to_policy(self, batch: list[ActiveJob], failures: dict[ActiveJob, Exception]) -> None:
        """Lets the jobs that have further calls be picked again."""
        with self._changed:
            self._policy.end_call(batch)
            for job in batch:
                job.has_run_out_of_memory_alone = False
                if job in failures:
                    self._fail(job, failures[job])
                elif job.sequence.next_call:
                    job.update_pending_call()
                else:
                    self._policy.remove(job)

    def _complete(self, call: _LaunchedCall) -> None:
        """Waits for the device to finish the call, learns from its time, and answers the jobs that it ended."""
        try:
            seconds = call.timer.wait()
        except Exception as error:
            with self._changed:
                for job in call.batch_sizes:
                    self._fail(job, self._classify(error, call.graph))
            return
        finally:
            self._counters.end_call(call.graph)
        if call.phase == DENOISE:
            self._counters.add("unet_calls", call.batch_size)
        for job, preview in call.previews.items():
            if job.on_preview:
                job.on_preview(preview)
        with self._changed:
            self._record_time(call, seconds)
            for job in call.ending:
                try:
                    job.result.set_result(job.sequence.result())
                except Exception as error:
                    self._fail(job, error)

    def _record_time(self, call: _LaunchedCall, seconds: float) -> None:
        cost = self._costs[call.graph]
        if len(call.batch_sizes) > 1:
            unbatched = sum(cost.seconds(batch_size, call.area) for batch_size in call.batch_sizes.values())
            self._saved_work += max(0, unbatched - cost.seconds(call.batch_size, call.area))
        cost.learn(Measurement(call.batch_size, call.area, max(seconds, 1e-6)), call.was_contended or self.is_contended)
        for job, batch_size in call.batch_sizes.items():
            job.seconds[call.phase] += seconds
            job.device_seconds += seconds * call.device_share * batch_size / call.batch_size
            if call.phase == DENOISE:
                job.batch_size_sum += call.batch_size

    def _classify(self, error: Exception, graph: str) -> Exception:
        """Turns a library's error into the one that the jobs' callers should get."""
        if self._device.has_faulted():
            self.fault = self.fault or error
            return DeviceFaultError()
        if is_out_of_memory(error):
            self._counters.add("out_of_memory", graph)
            return OutOfMemoryError(graph)
        return error

    def _fail_call(self, batch: list[ActiveJob], error: Exception) -> None:
        """Fails the batch's jobs, unless it ran out of memory: they are then tried again in smaller batches.

        A job that ran out of memory alone gets one more try, since other calls may have held some of it.
        """
        lacks_memory = isinstance(error, OutOfMemoryError)
        if lacks_memory:
            self._device.release_memory()
        with self._changed:
            if lacks_memory:
                self._policy.reduce_batch_size(batch, time.monotonic())
            self._policy.end_call(batch)
            for job in batch:
                if lacks_memory and not job.has_run_out_of_memory_alone:
                    job.has_run_out_of_memory_alone = len(batch) == 1
                else:
                    self._fail(job, error)

    def _fail(self, job: ActiveJob, error: Exception) -> None:
        self._policy.remove(job)
        if not job.result.done():
            job.result.set_exception(error)
