"""Shares one call to a replica among all the requests that need its result at about the same time."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from ...client import SdtritonError, ServerConnectionError

T = TypeVar("T")

# How long one slow replica may hold up a query to all of them.
_STRAGGLER_SECONDS = 1


class CachedCall(Generic[T]):
    """An async call that is in flight at most once ("single flight"), and whose last result is kept.

    An SdtritonError is returned and kept like any other result. This is not a cachetools cache, since a call in flight
    must never expire, and each caller says how old a result may be.
    """

    def __init__(self, call: Callable[[], Awaitable[T]]) -> None:
        self._call = call
        self._task: asyncio.Future[T | SdtritonError] | None = None
        self.started_at = -math.inf

    @property
    def age(self) -> float:
        """The seconds since the latest call started."""
        return time.monotonic() - self.started_at

    def refresh(self, max_age: float) -> "asyncio.Future[T | SdtritonError]":
        """Returns the latest call, or starts a new one if that has ended and is older than `max_age` seconds.

        The future is shared, so wait for it with `asyncio.wait`, which cancels nothing.
        """
        if self._task is None or (self._task.done() and self.age > max_age):
            self._task = asyncio.ensure_future(self._result_or_error())
            self.started_at = time.monotonic()
        return self._task

    async def _result_or_error(self) -> T | SdtritonError:
        try:
            return await self._call()
        except SdtritonError as error:
            return error


async def refresh_all(calls: list[CachedCall[T]], max_age: float) -> list[T | SdtritonError]:
    """Returns each call's result or error. Once one has succeeded, those that are slow count as connection errors."""
    tasks = [call.refresh(max_age) for call in calls]
    while pending := [task for task in tasks if not task.done()]:
        timeout = None
        if any(task.done() and not isinstance(task.result(), SdtritonError) for task in tasks):
            youngest_age = min(call.age for call, task in zip(calls, tasks, strict=True) if task in pending)
            timeout = _STRAGGLER_SECONDS - youngest_age
            if timeout <= 0:
                break
        await asyncio.wait(pending, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
    return [task.result() if task.done() else ServerConnectionError("It is slow to answer") for task in tasks]
