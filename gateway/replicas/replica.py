"""One Triton server: its connections, its load, and the jobs that were sent to it."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from ...client import AsyncClient
from ...client.fields import DEFAULT_NAME
from ...client.transport import Address, NoAnswerInTimeError, Tensors, Transport
from .cached_call import SharedAnswer
from .job import Job

T = TypeVar("T")

# A machine that vanishes closes no connection. So a replica with jobs is asked this often, and has this long to answer.
# That is longer than its own `ops serve` takes to notice a hang.
_PING_SECONDS, _SILENT_SECONDS = 5, 20
# A job that was sent this shortly before a reading may be missing from it.
_ADMISSION_SECONDS = 0.05


class Replica:
    def __init__(self, url: str) -> None:
        self.url = url
        self.status = SharedAnswer(self._read_status)
        # As it last described them.
        self.pipelines: dict[str, dict[str, Any]] = {}
        self._transport: Transport | None = None
        self._clients: dict[str, AsyncClient] = {}
        self._loads: dict[str, SharedAnswer[dict[str, Any]]] = {}
        self._sent_at: dict[object, float] = {}

    @property
    def open_jobs(self) -> int:
        return len(self._sent_at)

    def load(self, pipeline: str) -> SharedAnswer[dict[str, Any]]:
        if pipeline not in self._loads:
            self._loads[pipeline] = SharedAnswer(lambda: self._in_time(self._client(pipeline).load()))
        return self._loads[pipeline]

    def predicted_wait(self, pipeline: str, load: dict[str, Any]) -> float:
        """Its backlog, and a usual job's work for each that the reading came too early to count."""
        unseen = sum(sent > self.load(pipeline).asked_at - _ADMISSION_SECONDS for sent in self._sent_at.values())
        lately = sum(seconds for stage, seconds in load["timings"].items() if stage != "queue")
        usual = load["backlog_seconds"] / load["queued"] if load["queued"] else lately
        return load["backlog_seconds"] + unseen * (usual or 1)

    async def generate(self, job: Job) -> Tensors:
        call = asyncio.ensure_future(
            self._client(job.pipeline).send(
                job.tensors_now(), job.job_id, job.due, job.on_progress, job.parameters_now(), job.progress_seconds
            )
        )
        self._sent_at[call] = time.monotonic()
        try:
            while not (await asyncio.wait([call], timeout=_PING_SECONDS))[0]:
                ping = self.load(job.pipeline).refresh(_PING_SECONDS)
                waited_for: list[asyncio.Future[Any]] = [call, ping]
                await asyncio.wait(waited_for, return_when=asyncio.FIRST_COMPLETED)
                if not call.done() and isinstance(ping.result(), NoAnswerInTimeError):
                    raise self._silent()
            return call.result()
        finally:
            del self._sent_at[call]
            call.cancel()

    async def find_job(self, pipeline: str, job_id: str, cancel: bool) -> dict[str, Any]:
        if cancel:
            await self._in_time(self._client(pipeline).cancel(job_id))
        return await self._in_time(self._client(pipeline).progress(job_id))

    async def ask(self, question: Callable[[Transport], Awaitable[T]]) -> T:
        """For a quick call, in Triton's own terms."""
        self._transport = self._transport or Transport(Address.parse(self.url), timeout=None)
        return await self._in_time(question(self._transport))

    async def close(self) -> None:
        if self._transport:
            await self._transport.close()
        await asyncio.gather(*(client.close() for client in self._clients.values()))

    def _client(self, pipeline: str) -> AsyncClient:
        if pipeline not in self._clients:
            self._clients[pipeline] = AsyncClient(self.url, pipeline, retries=0)
        return self._clients[pipeline]

    async def _read_status(self) -> dict[str, Any]:
        status = await self._in_time(self._client(DEFAULT_NAME).status())
        self.pipelines = {
            name: {key: value for key, value in pipeline.items() if key != "load"}
            for name, pipeline in status["pipelines"].items()
        }
        return status

    async def _in_time(self, question: Awaitable[T]) -> T:
        try:
            return await asyncio.wait_for(question, _SILENT_SECONDS)
        except asyncio.TimeoutError:
            raise self._silent() from None

    def _silent(self) -> NoAnswerInTimeError:
        return NoAnswerInTimeError(f"{self.url} did not answer within {_SILENT_SECONDS} s")
