"""Draws a request's pictures at once, one job each, and tells of them as they go."""

import asyncio
import random
import time
from collections.abc import AsyncGenerator
from typing import Any

from ..client import Result, UnavailableError
from ..client.fields import Values
from .errors import is_full
from .replicas import Job, Replicas

_LONGEST_PATIENCE_SECONDS = 600

# A picture's number, and its progress or the picture itself.
News = tuple[int, dict[str, Any] | Result]


async def draw(replicas: Replicas, pipeline: str, inputs: list[Values], follow: bool) -> AsyncGenerator[News, None]:
    """The first failure ends them all, and so does closing the generator."""
    news: asyncio.Queue[News | Exception] = asyncio.Queue()
    refused: set[int] = set()
    give_up_at = time.monotonic() + _LONGEST_PATIENCE_SECONDS

    async def draw_one(number: int) -> Result:
        job = Job(pipeline, inputs[number], (lambda progress: news.put_nowait((number, progress))) if follow else None)
        while True:
            try:
                return await replicas.generate(job)
            except UnavailableError as error:
                refused.add(number)
                # Once any part of a request has been accepted, the rest waits for room: it may be in its own way.
                is_owed = len(refused) < len(inputs) or job.lost_on
                seconds = (error.retry_after or 1) * random.uniform(1, 1.25)
                if not (is_full(error) and is_owed and time.monotonic() + seconds < min(give_up_at, job.due)):
                    raise
            await asyncio.sleep(seconds)
            refused.discard(number)

    async def report(number: int) -> None:
        try:
            news.put_nowait((number, await draw_one(number)))
        except Exception as error:
            news.put_nowait(error)

    tasks = [asyncio.ensure_future(report(number)) for number in range(len(inputs))]
    try:
        left = len(tasks)
        while left:
            if isinstance(item := await news.get(), Exception):
                raise item
            left -= isinstance(item[1], Result)
            yield item
    finally:
        for task in tasks:
            task.cancel()
