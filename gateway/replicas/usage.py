"""Finds out what each job has used of a device, and counts that for its key."""

import asyncio
import json
from contextlib import suppress

from ...client import Reason, SdtritonError, ServerConnectionError, UnavailableError
from ...client.transport import Tensors
from ..keys.meter import UsageMeter
from ..log.record import RequestRecord
from ..store.usage import Amount
from .job import DispatchedJob
from .replica import Replica

# A cancel takes a moment to reach the worker. What comes later still is counted after the key's next failure.
_SECONDS_BEFORE_ASKING = 0.5


class UsageCollector:
    """A picture's `info` has its device-seconds. Those of a job that ends early are asked for afterwards."""

    def __init__(self, meter: UsageMeter) -> None:
        self._meter = meter
        # By the replica's URL, the pipeline and the key's name. One question covers all the failures before it.
        self._waiting: set[tuple[str, str, str]] = set()
        self._tasks: set[asyncio.Future[None]] = set()

    async def generate(self, replica: Replica, job: DispatchedJob) -> Tensors:
        """As `replica.generate`."""
        try:
            outputs = await replica.generate(job)
        except BaseException as error:
            if _may_have_run(error):
                self._ask_soon(replica, job.pipeline, job.request)
            raise
        for info in map(json.loads, outputs["info"].flat):
            job.request.note_picture(info)
            # A stored job may be run twice, so its pictures are counted with its one result.
            pictures = 0 if job.request.is_stored else 1
            self._meter.add(job.request.key, job.pipeline, Amount(pictures, info.get("device_seconds", 0)))
        return outputs

    def _ask_soon(self, replica: Replica, pipeline: str, request: RequestRecord) -> None:
        question = replica.url, pipeline, request.key.name

        async def ask() -> None:
            await asyncio.sleep(_SECONDS_BEFORE_ASKING)
            self._waiting.remove(question)
            with suppress(SdtritonError):
                if seconds := await replica.take_usage(pipeline, request.caller):
                    self._meter.add(request.key, pipeline, Amount(device_seconds=seconds))

        if question not in self._waiting:
            self._waiting.add(question)
            task = asyncio.ensure_future(ask())
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)


def _may_have_run(error: BaseException) -> bool:
    if isinstance(error, UnavailableError):
        return error.reason in (Reason.CANCELLED, Reason.DEADLINE_PASSED)
    return not isinstance(error, ServerConnectionError)
