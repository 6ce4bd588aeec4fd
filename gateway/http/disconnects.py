"""Works on a request only for as long as its caller is there."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from .bodies import Bodies, Reader

T = TypeVar("T")


def answer_unless_hung_up(
    request: Request, bodies: Bodies, read: Reader[T], answer: Callable[[T, Send], Awaitable[None]]
) -> Response:
    """`answer` gets what `read` made of the body, and is cancelled if the caller hangs up."""

    async def read_and_answer(send: Send) -> None:
        with suppress(ClientDisconnect):
            async with bodies.holding(request, read) as body:
                await _until_hung_up(answer(body, send), request.receive)

    return _Deferred(read_and_answer)


class _Deferred(Response):
    """Does a route's work while it is being sent, so that one block spans the body, the jobs and the last event."""

    def __init__(self, answer: Callable[[Send], Awaitable[None]]) -> None:
        super().__init__()
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._answer(send)


async def _until_hung_up(work: Awaitable[None], receive: Receive) -> None:
    async def hang_up() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    tasks = [asyncio.ensure_future(each) for each in (work, hang_up())]
    try:
        for task in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
            task.result()
    finally:
        for task in tasks:
            task.cancel()
