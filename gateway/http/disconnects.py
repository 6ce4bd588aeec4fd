"""Cancels the work on a request when its client disconnects."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from .bodies import BodyLimiter, Reader

T = TypeVar("T")


def respond_while_connected(
    request: Request, body_limiter: BodyLimiter, read: Reader[T], handle: Callable[[T, Send], Awaitable[None]]
) -> Response:
    """Returns the response for a route that takes a body.

    `read` parses the body, within the limits. `handle` gets the result and sends the real response. It is cancelled if
    the client disconnects, and that cancels its jobs.
    """

    async def read_and_handle(send: Send) -> None:
        with suppress(ClientDisconnect):
            async with body_limiter.hold(request, read) as body:
                await _run_until_disconnect(handle(body, send), request.receive)

    return _DeferredResponse(read_and_handle)


class _DeferredResponse(Response):
    """Does a route's work while it is being sent, so that one block spans the body, the jobs and the last event."""

    def __init__(self, handle: Callable[[Send], Awaitable[None]]) -> None:
        super().__init__()
        self._handle = handle

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._handle(send)


async def _run_until_disconnect(work: Awaitable[None], receive: Receive) -> None:
    async def wait_for_disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    tasks = [asyncio.ensure_future(work), asyncio.ensure_future(wait_for_disconnect())]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            # This raises the task's error, if it had one.
            task.result()
    finally:
        for task in tasks:
            task.cancel()
