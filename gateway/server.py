"""Serves one port, on a thread of its own."""

import asyncio
import logging
import socket
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from ..client.errors import SdtritonError
from .access import Access
from .http.bodies import Bodies
from .http.connections import KEEP_ALIVE_SECONDS, Connection, Connections, most_connections
from .replicas import Replicas

# For answers that are on their way out.
_LAST_WORDS_SECONDS = 5
# asyncio accepts this many at once, before any can be counted. The kernel holds far more for it.
_ACCEPTED_AT_ONCE, _BACKLOG = 16, 4096
# The kernel keeps a new connection for this long, or until it speaks. So no flood can push one out before it has.
_DEFERRED_SECONDS = 3

log = logging.getLogger("uvicorn.error")


class Gateway:
    """Serves on `listener`, from when the `with` block is entered until it is left."""

    def __init__(
        self,
        listener: socket.socket,
        make_app: Callable[[Replicas, Bodies, Access], ASGIApp],
        replicas: Replicas,
        access: Access,
    ) -> None:
        # asyncio leaves it off for this socket, and a small answer would then wait 40 ms for an acknowledgement.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, _DEFERRED_SECONDS)
        self.replicas, self._listener = replicas, listener
        self._bodies, self._connections = Bodies(), Connections(most_connections())
        protocol: Any = partial(Connection, self._connections)
        config = uvicorn.Config(
            make_app(replicas, self._bodies, access),
            http=protocol,
            ws="none",
            lifespan="off",
            log_level="error",
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            backlog=_ACCEPTED_AT_ONCE,
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()), name="gateway", daemon=True)

    def __enter__(self) -> "Gateway":
        self._thread.start()
        while not self._server.started:
            self.require_alive()
            time.sleep(0.01)
        self._listener.listen(_BACKLOG)
        return self

    def __exit__(self, *exception: object) -> None:
        self.drain(_LAST_WORDS_SECONDS)

    def require_alive(self) -> None:
        if not self._thread.is_alive():
            raise SdtritonError("The gateway stopped; its error is above")

    def is_answering(self, arrived_before: float) -> bool:
        """Whether any request that had arrived whole by then is still open, or an answer is still going out."""
        return self._bodies.earliest_arrival < arrived_before or self._connections.have_unsent_answers

    def drain(self, seconds: float = float("inf")) -> None:
        """Closes the port, and returns once the open requests have been answered."""
        self._server.should_exit = True
        give_up_at = time.monotonic() + seconds
        # Not `join`, after which an interrupted caller would see a live thread as ended.
        while self._thread.is_alive() and time.monotonic() < give_up_at:
            time.sleep(0.02)

    async def _serve(self) -> None:
        asyncio.get_running_loop().set_exception_handler(_LoopErrors().report)
        closing = asyncio.ensure_future(self._connections.keep_closing_silent_ones())
        try:
            await self._server.serve([self._listener])
        finally:
            closing.cancel()
            await self.replicas.close()


class _LoopErrors:
    """At most one a second, since asyncio would log a traceback for each connection that it fails to accept."""

    _logged_at = -1.0

    def report(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if time.monotonic() > self._logged_at + 1:
            self._logged_at = time.monotonic()
            log.error("The gateway met an error: %s", context["message"], exc_info=context.get("exception"))
