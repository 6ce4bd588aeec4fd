"""Draws a request's pictures at once, one job each, and tells of them as they go."""

import asyncio
import json
import secrets
from collections.abc import AsyncGenerator
from typing import Any

from ...client import Result
from ...client.encoding import encode_inputs
from ...client.fields import Values
from ..replicas import Job, Replicas

# Each job carries the request's photos, and is copied several times on its way. So large ones go a few at a time.
_PHOTO_BYTES_IN_FLIGHT = 16 * 2**20
# While there is no news, as during a restart, the last progress is told again.
_REPEAT_SECONDS = 2

# A picture's number, and its progress or the picture itself.
News = tuple[int, dict[str, Any] | Result]


async def draw(
    replicas: Replicas, pipeline: str, inputs: list[Values], arrival: float, follow: bool
) -> AsyncGenerator[News, None]:
    """The first failure ends them all, and so does closing the generator."""
    news: asyncio.Queue[News | Exception] = asyncio.Queue()
    group = secrets.token_hex(16) if len(inputs) > 1 else None
    jobs = [Job(pipeline, _as_tensors(values), group, arrival=arrival) for values in inputs]
    photo_bytes = sum(len(value) for value in inputs[0].values() if isinstance(value, bytes))
    at_once = min(len(jobs), max(1, _PHOTO_BYTES_IN_FLIGHT // max(1, photo_bytes)))
    in_flight, left = asyncio.Semaphore(at_once), len(jobs)

    def is_any_accepted() -> bool:
        return left < len(jobs) or sum(job.is_refused for job in jobs) < at_once

    async def report(number: int, job: Job) -> None:
        nonlocal left
        if follow:
            job.on_progress = lambda progress: news.put_nowait((number, progress))
        try:
            async with in_flight:
                outputs = await replicas.generate(job, is_any_accepted)
                left -= 1
            news.put_nowait((number, Result(outputs["image"][0, 0], json.loads(outputs["info"][0, 0]))))
        except Exception as error:
            news.put_nowait(error)

    tasks = [asyncio.ensure_future(report(*each)) for each in enumerate(jobs)]
    last_progress: dict[int, dict[str, Any]] = {}
    try:
        while left or not news.empty():
            try:
                item = await asyncio.wait_for(news.get(), _REPEAT_SECONDS) if last_progress else await news.get()
            except asyncio.TimeoutError:
                item = next(iter(last_progress.items()))
            if isinstance(item, Exception):
                raise item
            if isinstance(item[1], Result):
                last_progress.pop(item[0], None)
            else:
                last_progress[item[0]] = item[1]
            yield item
    finally:
        for task in tasks:
            task.cancel()


def _as_tensors(values: Values) -> dict[str, Any]:
    return encode_inputs({"job_id": secrets.token_hex(16), **values, "output_encoding": "binary"})
