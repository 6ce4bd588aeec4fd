"""What the three stages share: holding a request's ticket, counting how it ends, and passing its jobs on."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from ...client.errors import InvalidRequestError, UnavailableError
from ...pipeline.engines import DeviceFaultError
from ...pipeline.request.job import Job
from ...pipeline.spec.graph_inputs import Arrays
from ...pipeline.spec.manifest import model_name, worker_parts
from ..monitoring.counters import Counters
from ..state.cost_estimates import CostEstimates
from ..state.device_queue import CANCELLED, DEADLINE_PASSED, DeviceQueue, StoppedError
from .model import AsyncModel
from .responses import column, log_error

# In place of a job: asks a worker to time its device, unless that has been done.
CALIBRATE = b"calibrate"

_TICK_SECONDS = 0.1


class Stage(AsyncModel):
    def load(self) -> None:
        self.tally = Counters(self.ledger, self.manifest.name)
        # By worker, as the queues are.
        self.costs = [CostEstimates(self.ledger, self.manifest, device) for device in self.devices]
        self._held: dict[int, asyncio.Task] = {}
        self._stop_reasons: dict[int, str] = {}
        self._has_news = asyncio.Event()
        self.start(self._keep_ticking())

    def tick(self) -> None:
        """Ten times a second, while the stage has work."""
        for ticket, reason in self.queues[0].stopped().items():
            if ticket in self._held and ticket not in self._stop_reasons:
                self._stop_reasons[ticket] = reason
                self._held[ticket].cancel()
        self.tally.flush()

    def worker_model(self, worker: int) -> str:
        return model_name(self.manifest.name, worker_parts(len(self.devices))[worker], self.generation)

    async def answer(self, inputs: Arrays, sender: object) -> Arrays:
        with self.counting_failure():
            return await self.handle(inputs)

    @contextmanager
    def counting_failure(self) -> Iterator[None]:
        """Around all that the stage does for a request."""
        try:
            yield
        except Exception as error:
            self.tally.add("requests", _outcome(error))
            raise
        finally:
            self.tick_soon()

    def tick_soon(self) -> None:
        self._has_news.set()

    @contextmanager
    def holding(self, queue: DeviceQueue, ticket: int) -> Iterator[None]:
        """A cancel or a passed deadline raises StoppedError inside the block. Any error ends the ticket."""
        task = asyncio.current_task()
        assert task
        self._held[ticket] = task
        self.tick_soon()
        try:
            try:
                yield
            except asyncio.CancelledError:
                raise StoppedError(self._stop_reasons.get(ticket, CANCELLED)) from None
        except Exception as error:
            queue.end(ticket, _outcome(error))
            raise
        finally:
            self._held.pop(ticket, None)
            self._stop_reasons.pop(ticket, None)

    async def _keep_ticking(self) -> None:
        while True:
            if not self._held and not self.tally.is_busy:
                await self._has_news.wait()
            await asyncio.sleep(_TICK_SECONDS)
            self._has_news.clear()
            try:
                self.tick()
            except Exception as error:
                log_error(error)


def _outcome(error: Exception) -> str:
    if isinstance(error, StoppedError):
        return {CANCELLED: "cancelled", DEADLINE_PASSED: "expired"}.get(str(error), "failed")
    if isinstance(error, DeviceFaultError):
        return "failed"
    if isinstance(error, UnavailableError):
        return "refused"
    return "invalid" if isinstance(error, InvalidRequestError) else "failed"


def unpack_jobs(inputs: Arrays) -> list[Job]:
    return [Job.unpack(packed) for packed in inputs["job"][:, 0]]


def pack_jobs(jobs: list[Job]) -> Arrays:
    return {"job": column([job.pack() for job in jobs])}
