"""What the three stages share: stopping a request early, counting how it ends, and passing its jobs on."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ...client.caller import Caller
from ...client.errors import InvalidRequestError, Reason, UnavailableError
from ...client.schemas import Outcome
from ...client.tracing import start_span, tracer_provider
from ...pipeline.request.job import Job
from ...pipeline.spec.graph_inputs import Arrays
from ...pipeline.spec.manifest import model_name
from ..monitoring.counters import Counters
from ..monitoring.request_log import reason_for_log, write_request_line
from ..state.cost_estimates import CostEstimates
from ..state.device_queue import DeviceQueue, StoppedError
from ..state.request_table import StageName
from ..state.run_folder import device_model_name
from .model import AsyncModel
from .responses import column, log_error

# Sent in place of a job, this asks a worker to time its device, unless that has been done.
CALIBRATE = b"calibrate"
_SYNC_SECONDS = 0.1


class Stage(AsyncModel):
    """One stage of a pipeline's ensemble. Stages pass packed jobs to each other, in the tensor `job`."""

    def load(self) -> None:
        self.counters = Counters(self.state, self.manifest.name)
        # One for each worker, as the queues are.
        self.costs = [CostEstimates(self.state, self.manifest, device) for device in self.devices]
        # Both by request id.
        self._tasks_by_request: dict[int, asyncio.Task] = {}
        self._stop_reasons: dict[int, Reason] = {}
        self._needs_sync = asyncio.Event()
        self.start_task(self._keep_syncing())
        tracer_provider()

    async def shut_down(self) -> None:
        await super().shut_down()
        # Triton ends the process without running Python's exit handlers.
        if provider := tracer_provider():
            await asyncio.to_thread(provider.force_flush)

    def sync(self) -> None:
        """Stops the requests that the shared state says must stop, and writes to it what has happened here.

        It is called ten times a second while the stage has work.
        """
        for request_id, reason in self.state.requests.stopped().items():
            if request_id in self._tasks_by_request and request_id not in self._stop_reasons:
                self._stop_reasons[request_id] = reason
                self._tasks_by_request[request_id].cancel()
        self.counters.flush()

    def sync_soon(self) -> None:
        self._needs_sync.set()

    def worker_model(self, worker: int) -> str:
        """The name of the Triton model that runs the worker with this number."""
        if self.is_supervised:
            return device_model_name(self.devices[worker])
        return model_name(self.manifest.name, "denoise")

    @contextmanager
    def observing(self, stage: StageName, caller: Caller) -> Iterator[None]:
        """Goes around all that the stage does for a request. It traces that, and counts and logs an error."""
        with start_span(stage, caller.traceparent) as span:
            span.describe({"sdtriton.pipeline": self.manifest.name, "sdtriton.version": self.manifest.version})
            try:
                yield
            except Exception as error:
                outcome = _outcome_of(error)
                span.describe({"sdtriton.outcome": outcome}, has_failed=outcome == "failed")
                self.counters.add("requests", outcome)
                self.log_request(caller, outcome, reason=reason_for_log(error))
                raise
            finally:
                self.sync_soon()

    @contextmanager
    def charging_on_failure(self, caller: Caller, device_seconds: Callable[[], float]) -> Iterator[None]:
        """Keeps what a request that fails in the block has used of the device, for its gateway to count."""
        try:
            yield
        except BaseException:
            if caller.request_id and device_seconds():
                self.state.unreported_usage.add(self.manifest.name, caller.key, device_seconds())
            raise

    def log_request(self, caller: Caller, outcome: Outcome, **fields: object) -> None:
        """Has the supervisor log a request that came straight to Triton. A gateway logs its own."""
        if self.is_supervised and not caller.request_id:
            pipeline = {"pipeline": self.manifest.name, "version": self.manifest.version}
            write_request_line({"key": caller.key, **pipeline, "outcome": outcome, **fields})

    @contextmanager
    def working_on(self, queue: DeviceQueue, request_id: int) -> Iterator[None]:
        """Goes around the stage's work on an admitted request.

        A cancel or a passed deadline interrupts the block with StoppedError. Any error takes the request out of the
        queue.
        """
        task = asyncio.current_task()
        assert task
        self._tasks_by_request[request_id] = task
        self.sync_soon()
        try:
            try:
                yield
            except asyncio.CancelledError:
                raise StoppedError(self._stop_reasons.get(request_id, Reason.CANCELLED)) from None
        except Exception as error:
            queue.end(request_id, _outcome_of(error))
            raise
        finally:
            self._tasks_by_request.pop(request_id, None)
            self._stop_reasons.pop(request_id, None)

    async def _keep_syncing(self) -> None:
        while True:
            if not self._tasks_by_request and not self.counters.is_busy:
                await self._needs_sync.wait()
            await asyncio.sleep(_SYNC_SECONDS)
            self._needs_sync.clear()
            try:
                self.sync()
            except Exception as error:
                log_error(error)


def unpack_jobs(inputs: Arrays) -> list[Job]:
    return [Job.unpack(packed) for packed in inputs["job"][:, 0]]


def pack_jobs(jobs: list[Job]) -> Arrays:
    return {"job": column([job.pack() for job in jobs])}


def _outcome_of(error: Exception) -> Outcome:
    if isinstance(error, InvalidRequestError):
        return "invalid"
    if not isinstance(error, UnavailableError) or error.reason is Reason.INTERRUPTED:
        return "failed"
    if error.reason is Reason.CANCELLED:
        return "cancelled"
    # Its deadline passed on the way. One that admission saw to be too short counts as a rejection.
    if isinstance(error, StoppedError) and error.reason is Reason.DEADLINE_PASSED:
        return "expired"
    return "refused"
