"""The gateway's view of one Triton server."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, cast

from ...client import AsyncClient, SdtritonError
from ...client.address import Address
from ...client.caller import Caller
from ...client.fields import DEFAULT_NAME, TAKE_USAGE_PARAMETER
from ...client.schemas import Load, PipelineDescription
from ...client.transport import NoAnswerInTimeError, Tensors, Transport
from .cached_call import CachedCall
from .job import DispatchedJob

T = TypeVar("T")

# A machine that vanishes closes no connection, so a replica that has jobs is pinged this often.
_PING_SECONDS = 5
# How long it has to answer a ping or a query. This is longer than its own `ops serve` takes to notice a hang.
_TIMEOUT_SECONDS = 20
# A job that was sent this shortly before the load was read may be missing from that load.
_ADMISSION_SECONDS = 0.05


class Replica:
    """Holds the connections to one Triton server, its latest status and load, and the jobs that are open on it."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.status = CachedCall(self._read_status)
        # The pipelines in the last status that it sent, by name.
        self.pipelines: dict[str, PipelineDescription] = {}
        # Whether it answered the last request for its status.
        self.is_answering = False
        self._transport: Transport | None = None
        self._clients: dict[str, AsyncClient] = {}
        self._loads: dict[str, CachedCall[Load]] = {}
        # When each open job's call was sent.
        self._sent_at: dict[asyncio.Future[Tensors], float] = {}

    @property
    def open_jobs(self) -> int:
        return len(self._sent_at)

    def load(self, pipeline: str) -> CachedCall[Load]:
        """Returns the cached call that reads how busy a pipeline is."""
        if pipeline not in self._loads:
            self._loads[pipeline] = CachedCall(lambda: self._read_load(pipeline))
        return self._loads[pipeline]

    def predicted_wait(self, pipeline: str, load: Load) -> float:
        """Returns a new job's wait in seconds: the backlog, plus a typical job for each one sent since `load`."""
        counted_until = self.load(pipeline).started_at - _ADMISSION_SECONDS
        uncounted_jobs = sum(sent_at > counted_until for sent_at in self._sent_at.values())
        if load["queued"]:
            seconds_per_job = load["backlog_seconds"] / load["queued"]
        else:
            seconds_per_job = sum(seconds for stage, seconds in load["timings"].items() if stage != "queue")
        return load["backlog_seconds"] + uncounted_jobs * (seconds_per_job or 1)

    async def generate(self, job: DispatchedJob) -> Tensors:
        """Sends the job once and returns its outputs. It gives up if the replica stops answering pings meanwhile."""
        call = asyncio.ensure_future(
            self._client(job.pipeline).send(
                job.tensors_to_send(),
                job.job_id,
                job.deadline_at,
                job.on_progress,
                job.parameters_to_send(),
                job.progress_seconds,
                job.pass_on_preview if job.on_preview else None,
            )
        )
        self._sent_at[call] = time.monotonic()
        try:
            while True:
                done, _ = await asyncio.wait([call], timeout=_PING_SECONDS)
                if done:
                    return call.result()
                ping = self.load(job.pipeline).refresh(_PING_SECONDS)
                call_and_ping: list[asyncio.Future[Any]] = [call, ping]
                await asyncio.wait(call_and_ping, return_when=asyncio.FIRST_COMPLETED)
                if not call.done() and isinstance(ping.result(), NoAnswerInTimeError):
                    raise self._timeout_error()
        finally:
            del self._sent_at[call]
            call.cancel()

    async def find_job(self, pipeline: str, job_id: str, cancel: bool, caller: Caller) -> dict[str, Any]:
        """Returns the progress of one of the caller's jobs, after cancelling it if `cancel` is set."""
        action = "cancel" if cancel else "progress"
        return await self._with_timeout(self._client(pipeline).ask_jobs(action, job_id, caller.as_parameters()))

    async def take_usage(self, pipeline: str, caller: Caller) -> float:
        """Returns the device's seconds that the caller's failed and cancelled jobs have used since the last call."""
        parameters = caller.as_parameters() | {TAKE_USAGE_PARAMETER: 1}
        answer = await self._with_timeout(self._client(pipeline).ask_jobs("load", None, parameters))
        return answer.get("device_seconds", 0)

    async def query(self, call: Callable[[Transport], Awaitable[T]]) -> T:
        """Makes a quick call to Triton's own API, such as for a model's config."""
        if self._transport is None:
            self._transport = Transport(Address.parse(self.url), timeout=None)
        return await self._with_timeout(call(self._transport))

    async def close(self) -> None:
        if self._transport:
            await self._transport.close()
        await asyncio.gather(*(client.close() for client in self._clients.values()))

    def _client(self, pipeline: str) -> AsyncClient:
        if pipeline not in self._clients:
            self._clients[pipeline] = AsyncClient(self.url, pipeline, retries=0)
        return self._clients[pipeline]

    async def _read_load(self, pipeline: str) -> Load:
        return cast(Load, await self._with_timeout(self._client(pipeline).load()))

    async def _read_status(self) -> dict[str, Any]:
        try:
            status = await self._with_timeout(self._client(DEFAULT_NAME).status())
        except SdtritonError:
            self.is_answering = False
            raise
        self.is_answering = True
        self.pipelines = {name: _without_load(pipeline) for name, pipeline in status["pipelines"].items()}
        return status

    async def _with_timeout(self, call: Awaitable[T]) -> T:
        try:
            return await asyncio.wait_for(call, _TIMEOUT_SECONDS)
        except asyncio.TimeoutError:
            raise self._timeout_error() from None

    def _timeout_error(self) -> NoAnswerInTimeError:
        return NoAnswerInTimeError(f"{self.url} did not answer within {_TIMEOUT_SECONDS} s")


def _without_load(pipeline_status: dict[str, Any]) -> PipelineDescription:
    return cast(PipelineDescription, {key: value for key, value in pipeline_status.items() if key != "load"})
