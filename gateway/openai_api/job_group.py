"""Generates a request's images concurrently, with one job for each, and reports on them as they go."""

import asyncio
import secrets
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Any

from ...client import Preview, Result
from ...client.fields import Values
from ..log.record import RequestRecord
from ..replicas.dispatcher import JobDispatcher
from ..replicas.job import DispatchedJob, as_result, as_tensors
from ..replicas.updates import JobUpdates

# Each job carries the request's input images, and is copied several times on its way. So large ones go a few at a time.
_MAX_INPUT_BYTES_IN_FLIGHT = 16 * 2**20
# While nothing happens, as during a restart, the last progress is repeated this often.
_REPEAT_SECONDS = 2


@dataclass(frozen=True)
class ImageProgress:
    """Says how far the job of one of a request's images has come."""

    index: int
    progress: dict[str, Any]


@dataclass(frozen=True)
class ImagePreview:
    """Carries a preview of one of a request's images."""

    index: int
    preview: Preview


@dataclass(frozen=True)
class ImageCompleted:
    """Carries one of a request's images."""

    index: int
    result: Result


ImageEvent = ImageProgress | ImagePreview | ImageCompleted


class JobGroup:
    """The jobs of one request. Each has an entry of `inputs`, and may run on another replica than the rest."""

    def __init__(
        self, dispatcher: JobDispatcher, request: RequestRecord, pipeline: str, inputs: list[Values], arrival: float
    ) -> None:
        self._dispatcher = dispatcher
        group = secrets.token_hex(16) if len(inputs) > 1 else None
        self._jobs = [DispatchedJob(pipeline, as_tensors(values), request, group, arrival=arrival) for values in inputs]
        self._max_in_flight = _max_jobs_in_flight(inputs)
        self._in_flight = asyncio.Semaphore(self._max_in_flight)
        self._completed = 0
        self._wants_previews = bool(inputs[0].get("previews"))
        self._events = JobUpdates[ImageEvent | Exception]()

    async def run(self, with_progress: bool) -> AsyncGenerator[ImageEvent, None]:
        """Runs the jobs and yields their events. The first error cancels them all, as closing the generator does."""
        tasks = [asyncio.ensure_future(self._run_job(index, with_progress)) for index in range(len(self._jobs))]
        last_progress: dict[int, ImageProgress] = {}
        images_left = len(self._jobs)
        try:
            while images_left:
                event = await self._next_event(fallback=next(iter(last_progress.values()), None))
                if isinstance(event, Exception):
                    raise event
                if isinstance(event, ImageCompleted):
                    last_progress.pop(event.index, None)
                    images_left -= 1
                elif isinstance(event, ImageProgress):
                    last_progress[event.index] = event
                yield event
        finally:
            for task in tasks:
                task.cancel()

    async def _next_event(self, fallback: ImageProgress | None) -> ImageEvent | Exception:
        """Waits for the next event. If there is a `fallback`, it returns that when none comes for a while."""
        if fallback is None:
            return await self._events.get()
        try:
            return await asyncio.wait_for(self._events.get(), _REPEAT_SECONDS)
        except asyncio.TimeoutError:
            return fallback

    async def _run_job(self, index: int, with_progress: bool) -> None:
        """Runs one job, and queues its progress and previews, and then its image or its error."""
        job = self._jobs[index]
        if with_progress:
            job.on_progress = lambda progress: self._events.put(ImageProgress(index, progress))
        if self._wants_previews:
            job.on_preview = lambda preview: self._events.put_preview(index, ImagePreview(index, preview))
        try:
            async with self._in_flight:
                job.is_rest_of_request = self._completed > 0
                outputs = await self._dispatcher.generate(job, self._is_any_admitted)
                self._completed += 1
            self._events.put(ImageCompleted(index, as_result(outputs)))
        except Exception as error:
            self._events.put(error)

    def _is_any_admitted(self) -> bool:
        """Returns whether any job has completed, or is in flight and hasn't been rejected."""
        return self._completed > 0 or sum(job.is_rejected for job in self._jobs) < self._max_in_flight


def _max_jobs_in_flight(inputs: list[Values]) -> int:
    bytes_per_job = sum(len(value) for value in inputs[0].values() if isinstance(value, bytes))
    jobs_that_fit = _MAX_INPUT_BYTES_IN_FLIGHT // max(1, bytes_per_job)
    return min(len(inputs), max(1, jobs_that_fit))
