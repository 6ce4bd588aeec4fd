import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from ...client import SdtritonError

T = TypeVar("T")


class SharedAnswer(Generic[T]):
    """Asks once for all who want to know at about the same time. A failure is an answer too."""

    def __init__(self, ask: Callable[[], Awaitable[T]]) -> None:
        self._ask = ask
        self._task: asyncio.Future[T | SdtritonError] | None = None
        self.asked_at = -math.inf

    @property
    def age(self) -> float:
        return time.monotonic() - self.asked_at

    def refresh(self, max_age: float) -> "asyncio.Future[T | SdtritonError]":
        """The future is shared, so wait for it with `asyncio.wait`, which cancels nothing."""
        if self._task is None or (self._task.done() and self.age > max_age):
            self._task, self.asked_at = asyncio.ensure_future(self._answer()), time.monotonic()
        return self._task

    async def _answer(self) -> T | SdtritonError:
        try:
            return await self._ask()
        except SdtritonError as error:
            return error
