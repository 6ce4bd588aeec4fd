import asyncio
import itertools
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from queue import PriorityQueue
from typing import Any, TypeVar

T = TypeVar("T")

# Decoding eight of the largest photos takes well under a minute.
_STUCK_SECONDS = 300


class PriorityThreadPool:
    """Threads for one kind of blocking work, so that a slow kind can't hold up a quick one."""

    def __init__(self, count: int) -> None:
        self._pool = ThreadPoolExecutor(count)
        self._waiting: PriorityQueue[tuple[int, int, Future[Any], Callable[[], Any]]] = PriorityQueue()
        self._numbers = itertools.count()
        self._started_at: dict[Future[Any], float] = {}

    @property
    def is_stuck(self) -> bool:
        return any(start + _STUCK_SECONDS < time.monotonic() for start in list(self._started_at.values()))

    async def run(self, work: Callable[..., T], *arguments: Any, place: int = 0) -> T:
        """Of the work that waits, the lowest `place` goes first. Work that is cancelled meanwhile never runs."""
        future: Future[T] = Future()
        # A request that overtakes takes the place of the one that it passed, so of two with one place the later leads.
        number = -next(self._numbers) if place else next(self._numbers)
        self._waiting.put((place, number, future, partial(work, *arguments)))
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
