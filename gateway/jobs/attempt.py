"""One try at a stored job: generates its images, and records in the store what came of that."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Any, TypeVar

from ...client import PipelineNotFoundError, Reason, ServerConnectionError, UnavailableError
from ...client.schemas import PipelineDescription
from ..errors import ApiError, as_api_error
from ..keys.cache import KeyCache
from ..log.outages import OutageLog
from ..log.record import RequestRecord, recording
from ..openai_api.generation import collect_images, generate_images
from ..replicas.dispatcher import JobDispatcher
from ..store.errors import StoreError
from ..store.job_queue import MAX_TRIES
from ..store.job_record import EndState, JobRecord
from ..store.keys import ApiKey
from ..store.store import Store
from .formats import Document, read_request, write_error, write_pictures

T = TypeVar("T")

_SAVE_RETRY_SECONDS = 1


class Attempt:
    """The job must have been claimed. `run` returns once it has ended, or is back in the queue."""

    def __init__(self, job: JobRecord, key: ApiKey, store: Store, dispatcher: JobDispatcher, saving: OutageLog) -> None:
        self.job = job
        self.record = RequestRecord(job.request_id, is_stored=True)
        self.record.identify(key)
        # Why the job went back to the queue untried, if it did.
        self.put_off_by: Exception | None = None
        self._store, self._dispatcher, self._saving = store, dispatcher, saving
        self._stopped = asyncio.Event()

    def stop(self) -> None:
        """Cancels the generation. A result that is being saved is saved all the same."""
        self._stopped.set()

    async def run(self, description: PipelineDescription) -> None:
        job, record = self.job, self.record
        assert job.request
        with recording("stored job", record, job.request["traceparent"]):
            record.note(job_id=job.job_id, pipeline=job.pipeline, waited=round(time.time() - job.created_at, 2))
            record.note(attempt=job.interruptions + 1)
            generation = asyncio.ensure_future(self._generate(description))
            stopping = asyncio.ensure_future(self._stopped.wait())
            await asyncio.wait([generation, stopping], return_when=asyncio.FIRST_COMPLETED)
            stopping.cancel()
            if generation.cancel():
                record.note(outcome="cancelled", reason="stopped")
                await self._save(self._store.queue.release, job)
                return
            try:
                result, pictures = generation.result()
            except Exception as error:
                await self._handle_failure(error)
            else:
                await self._finish("done", result, pictures)

    async def _generate(self, description: PipelineDescription) -> tuple[Document, dict[str, bytes]]:
        files = {}
        for name in self.job.files:
            file = await self._store.run(self._store.files.storage.read, name)
            if file is None:
                raise ApiError(500, "server_error", "This job's photo is missing from the server's storage")
            files[name] = file
        request = read_request(self.job, files)
        # A deadline counts from when the job was submitted.
        arrival = time.monotonic() - max(0, time.time() - self.job.created_at)
        events = generate_images(self._dispatcher, request, self.job.pipeline, description, arrival)
        return write_pictures(request, await collect_images(events))

    async def _handle_failure(self, error: Exception) -> None:
        api_error = as_api_error(error)
        if _is_no_fault_of_the_job(error):
            self.put_off_by = error
            self.record.level = logging.DEBUG
            await self._save(self._store.queue.release, self.job)
        elif api_error.status < 500:
            await self._finish("expired" if api_error.outcome == "expired" else "invalid", write_error(api_error), {})
        elif api_error.status == 500 and self.job.interruptions + 1 >= MAX_TRIES:
            await self._finish("failed", write_error(api_error), {})
        else:
            # An error may also be what a job sees of a process that is dying, so it too is tried again.
            job = await self._save(self._store.queue.interrupt, self.job)
            self.record.note(outcome="failed" if job and job.has_ended else "retrying")

    async def _finish(self, state: EndState, result: Document, pictures: dict[str, bytes]) -> None:
        if await self._save(self._store.queue.finish, self.job, self.record.key.name, state, result, pictures):
            self.record.note(outcome=state)
        else:
            self.record.note(outcome="cancelled", reason="stopped")

    async def _save(self, method: Callable[..., T], *arguments: Any) -> T:
        """Tries until it succeeds, so that neither a full disk nor a database's restart loses a result."""
        while True:
            with self._saving.attempt():
                return await self._store.run(method, *arguments)
            await asyncio.sleep(_SAVE_RETRY_SECONDS)


def log_job(job: JobRecord, keys: KeyCache, outcome: str, reason: str) -> None:
    """Logs what happened to a stored job outside any try."""
    record, key = RequestRecord(job.request_id, is_stored=True), keys.with_id(job.owner)
    with recording("stored job", record, None):
        record.note(key=key and key.name, outcome=outcome, reason=reason, pipeline=job.pipeline, job_id=job.job_id)


def _is_no_fault_of_the_job(error: Exception) -> bool:
    """Whether the server was full, down or without the pipeline, or the store was down."""
    if isinstance(error, UnavailableError):
        return error.reason not in (Reason.INTERRUPTED, Reason.DEADLINE_PASSED)
    return isinstance(error, ServerConnectionError | PipelineNotFoundError | StoreError)
