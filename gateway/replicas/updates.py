"""Holds what jobs report until a caller is ready to read it."""

import asyncio
from collections import defaultdict, deque
from typing import Generic, TypeVar

from ...client.result import PREVIEWS_KEPT

T = TypeVar("T")


class JobUpdates(Generic[T]):
    """A queue that keeps only each job's newest previews, so that a slow reader neither lags nor fills the memory."""

    def __init__(self) -> None:
        # Each entry holds the update to return at that turn, unless it has been dropped.
        self._turns: asyncio.Queue[deque[T]] = asyncio.Queue()
        self._previews: dict[int, deque[T]] = defaultdict(lambda: deque(maxlen=PREVIEWS_KEPT))

    def put(self, update: T) -> None:
        self._turns.put_nowait(deque([update]))

    def put_preview(self, job: int, update: T) -> None:
        self._previews[job].append(update)
        self._turns.put_nowait(self._previews[job])

    async def get(self) -> T:
        while not (waiting := await self._turns.get()):
            pass
        return waiting.popleft()
