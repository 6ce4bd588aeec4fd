"""Runs uvicorn on one port, on a thread of its own."""

import asyncio
import logging
import socket
import threading
import time
from functools import partial
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from ..client.address import local_url
from ..client.errors import SdtritonError
from .context import GatewayContext
from .http.connections import KEEP_ALIVE_SECONDS, ConnectionLimiter, LimitedConnection, max_connections
from .jobs.background import BackgroundWork
from .log.middleware import RequestLogMiddleware

# How long responses that are still being sent may hold up the exit.
_SHUTDOWN_GRACE_SECONDS = 5
# asyncio accepts this many connections at once, before any can be counted. The kernel's backlog holds far more.
_ACCEPT_BATCH_SIZE = 16
_KERNEL_BACKLOG = 4096
# The kernel holds a new connection back for this long, or until its first bytes arrive. So a flood of connections
# can't evict one that has not yet had the time to send its request.
_DEFER_ACCEPT_SECONDS = 3

log = logging.getLogger("sdtriton")


class Gateway:
    """An HTTP server that serves `app` on `listener` while its `with` block lasts. `factory.py` builds one."""

    def __init__(
        self, listener: socket.socket, app: ASGIApp, context: GatewayContext, background: BackgroundWork | None = None
    ) -> None:
        # asyncio leaves this off for our socket, and a small response would then wait 40 ms for an acknowledgement.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, _DEFER_ACCEPT_SECONDS)
        host, port = listener.getsockname()[:2]
        self.url = local_url("http", host, port)
        self.context = context
        self.app = app
        self._background = background
        self._listener = listener
        self._connections = ConnectionLimiter(max_connections())
        protocol: Any = partial(LimitedConnection, self._connections)
        config = uvicorn.Config(
            RequestLogMiddleware(app),
            http=protocol,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            backlog=_ACCEPT_BATCH_SIZE,
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()), name="gateway", daemon=True)

    def __enter__(self) -> "Gateway":
        self._thread.start()
        while not self._server.started:
            self.require_alive()
            time.sleep(0.01)
        self._listener.listen(_KERNEL_BACKLOG)
        return self

    def __exit__(self, *exception: object) -> None:
        self.drain(_SHUTDOWN_GRACE_SECONDS)

    def require_alive(self) -> None:
        if not self._thread.is_alive():
            raise SdtritonError("The gateway stopped; its error is above")

    def is_answering(self, arrived_before: float) -> bool:
        """Returns whether a request that had fully arrived by then is still open, or a response is still being sent."""
        return self.context.body_limiter.earliest_arrival < arrived_before or self._connections.has_unsent_responses

    def stop_background_work(self) -> None:
        """Gives the stored jobs that are running back to the store, within a second, and takes no more."""
        if self._background:
            self._background.stop()

    def drain(self, seconds: float = float("inf")) -> None:
        """Closes the port, and returns once the open requests have been answered."""
        self.stop_background_work()
        self._server.should_exit = True
        give_up_at = time.monotonic() + seconds
        # This polls, since after an interrupted `join` a live thread would be seen as ended.
        while self._thread.is_alive() and time.monotonic() < give_up_at:
            time.sleep(0.02)

    async def _serve(self) -> None:
        asyncio.get_running_loop().set_exception_handler(_LoopErrorLogger().handle)
        timeouts = asyncio.ensure_future(self._connections.enforce_timeouts())
        work = [self._server.serve([self._listener])]
        if self._background:
            work.append(self._background.run())
        try:
            await asyncio.gather(*work)
        finally:
            timeouts.cancel()
            await self.context.pool.close()


class _LoopErrorLogger:
    """Logs at most one event loop error a second. asyncio would log one for each connection that it fails to accept."""

    _logged_at = -1.0

    def handle(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if time.monotonic() > self._logged_at + 1:
            self._logged_at = time.monotonic()
            log.error("The gateway met an error: %s", context["message"], exc_info=context.get("exception"))
