"""Runs blocking work, such as decoding and encoding images, without holding up a model's event loop."""

import asyncio
import itertools
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from queue import PriorityQueue
from typing import Any, TypeVar

T = TypeVar("T")
# Decoding eight of the largest photos takes well under a minute.
_STUCK_SECONDS = 300
# An image with more takes seconds and up to 16 bytes a pixel. It gets other threads, so that none queues behind it.
HUGE_IMAGE_PIXELS = 4_000_000


class PriorityThreadPool:
    """A thread pool that works in the request queue's order. Each kind of work has a pool of its own."""

    def __init__(self, threads: int) -> None:
        self._pool = ThreadPoolExecutor(threads)
        self._waiting: PriorityQueue[tuple[int, int, Future[Any], Callable[[], Any]]] = PriorityQueue()
        self._numbers = itertools.count()
        self._started_at: dict[Future[Any], float] = {}

    @property
    def is_stuck(self) -> bool:
        return any(start + _STUCK_SECONDS < time.monotonic() for start in list(self._started_at.values()))

    async def run(self, work: Callable[[], T], order: int | None = None) -> T:
        """Returns the work's result. Work that is cancelled while it waits never runs.

        `order` is its request's in the queue, and the lowest goes first. Work with none runs in the order it came.
        """
        future: Future[T] = Future()
        if order is None:
            self._waiting.put((0, next(self._numbers), future, work))
        else:
            # A request that overtakes is given the order of the one that it passed, so of two alike the later leads.
            self._waiting.put((order, -next(self._numbers), future, work))
        self._pool.submit(self._run_first)
        return await asyncio.wrap_future(future)

    def _run_first(self) -> None:
        *_, future, work = self._waiting.get()
        if future.set_running_or_notify_cancel():
            self._started_at[future] = time.monotonic()
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)
            del self._started_at[future]
