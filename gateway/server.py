"""Runs the gateway on a thread of its own."""

import socket
import threading
import time

import uvicorn

from ..client.errors import SdtritonError
from .app import make_app
from .guard import Access
from .replicas import Replicas

# For answers that are on their way out.
_LAST_WORDS_SECONDS = 5
# Longer than a proxy or an SDK keeps an idle connection, so that it never sends on one that is closing.
_KEEP_ALIVE_SECONDS = 75


class Gateway:
    """Serves on `listener`, from when the `with` block is entered until it is left."""

    def __init__(self, listener: socket.socket, replicas: Replicas, access: Access) -> None:
        # asyncio leaves it off for this socket, and a small answer would then wait 40 ms for an acknowledgement.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        config = uvicorn.Config(
            make_app(replicas, access),
            # Unlike httptools, it limits the size of the headers.
            http="h11",
            ws="none",
            loop="asyncio",
            log_level="error",
            access_log=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=([listener],), name="gateway", daemon=True)

    def __enter__(self) -> "Gateway":
        self._thread.start()
        while not self._server.started:
            self.require_alive()
            time.sleep(0.01)
        return self

    def __exit__(self, *exception: object) -> None:
        self.drain(_LAST_WORDS_SECONDS)

    def require_alive(self) -> None:
        if not self._thread.is_alive():
            raise SdtritonError("The gateway stopped; its error is above")

    def drain(self, seconds: float = float("inf")) -> None:
        """Closes the port, and returns once the open requests have been answered."""
        self._server.should_exit = True
        give_up_at = time.monotonic() + seconds
        # Not `join`, after which an interrupted caller would see a live thread as ended.
        while self._thread.is_alive() and time.monotonic() < give_up_at:
            time.sleep(0.02)
