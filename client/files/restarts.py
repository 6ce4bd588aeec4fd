"""Lets a batch ride out a restart of its server."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, nullcontext

from ..errors import PipelineNotFoundError, Reason, SdtritonError, ServerConnectionError, UnavailableError
from ..reporting import Report
from ..result import Result
from ..transport import is_interruption

# Long enough to reboot a machine and load a large model.
MAX_OUTAGE_SECONDS = 1800
# An image fails once this many servers have died under it, since it may be what kills them.
_MAX_INTERRUPTIONS = 3
_RETRY_SECONDS = 1
_DOWN_REASONS = (Reason.STARTING, Reason.RESTARTING, Reason.SHUTTING_DOWN, Reason.INTERRUPTED, Reason.UNKNOWN)


class RestartWaiter:
    """Holds all of a batch's requests while the server is down, and sends those that it lost again."""

    def __init__(self, check_server: Callable[[], Awaitable[dict[str, object]]], warn: Report) -> None:
        """`check_server` returns the pipeline's load."""
        self._check_server, self._warn = check_server, warn
        self._waiting = asyncio.Lock()
        # Interrupted images are sent again one at a time, so that one which kills the server takes no other with it.
        self._retrying = asyncio.Lock()

    async def generate(self, send: Callable[[], Awaitable[Result]]) -> Result:
        """Raises ServerConnectionError if the server stays down, and UnavailableError if the image keeps killing it."""
        interruptions = 0
        while True:
            turn: AbstractAsyncContextManager[None] = self._retrying if interruptions else nullcontext()
            async with turn:
                try:
                    return await send()
                except (ServerConnectionError, UnavailableError) as error:
                    if not _is_down(error):
                        raise
                    # Triton's own errors, as it stops, have no reason.
                    is_tritons_own = isinstance(error, UnavailableError) and error.reason is Reason.UNKNOWN
                    interruptions += is_interruption(error) or is_tritons_own
                    await self._wait_for_server()
            if interruptions >= _MAX_INTERRUPTIONS:
                message = f"the server died or hung up {interruptions} times while it had this picture"
                raise UnavailableError(message, Reason.INTERRUPTED)

    async def _wait_for_server(self) -> None:
        # A server may still seem well for a moment after one of its processes has died.
        await asyncio.sleep(_RETRY_SECONDS)
        async with self._waiting:
            if await self._is_up():
                return
            self._warn(f"the server is down; waiting up to {MAX_OUTAGE_SECONDS // 60} minutes for it to come back")
            give_up_at = time.monotonic() + MAX_OUTAGE_SECONDS
            while not await self._is_up():
                if time.monotonic() > give_up_at:
                    raise ServerConnectionError(f"The server was down for {MAX_OUTAGE_SECONDS // 60} minutes")
                await asyncio.sleep(_RETRY_SECONDS)

    async def _is_up(self) -> bool:
        try:
            return not (await self._check_server())["closed"]
        except (ServerConnectionError, UnavailableError, PipelineNotFoundError):
            return False


def _is_down(error: SdtritonError) -> bool:
    return isinstance(error, ServerConnectionError) or error.reason in _DOWN_REASONS
