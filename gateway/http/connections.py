"""Limits on connections, which uvicorn lacks: how many may be open, and how long one may be silent."""

import asyncio
import resource
import time
from collections import OrderedDict
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

# For a new connection's first line and headers.
FIRST_REQUEST_SECONDS = 20
# Longer than a proxy or an SDK keeps an idle connection, so that it never sends on one that is closing.
KEEP_ALIVE_SECONDS = 75
# For a caller to take any more of an answer.
_UNREAD_SECONDS = 60
_MOST_CONNECTIONS = 4096
_WANTED_FILES = 65536
# For the rest of the process: supervising Triton, uploads on disk, and connections that are about to be closed.
_SPARE_FILES = 384
_PORTS = 2
_TOO_MANY = b"HTTP/1.1 503 Service Unavailable\r\nRetry-After: 5\r\nConnection: close\r\nContent-Length: 0\r\n\r\n"


def most_connections() -> int:
    """On one port. It first raises this process's limit of open files, which is often only 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return _MOST_CONNECTIONS
    soft = max(soft, _WANTED_FILES if hard == resource.RLIM_INFINITY else min(hard, _WANTED_FILES))
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return max(16, min(_MOST_CONNECTIONS, (soft - _SPARE_FILES) // _PORTS))


class Connections:
    """One port's. When it is full, one that keeps the server waiting makes room for a new one."""

    def __init__(self, most: int) -> None:
        self._most = most
        # In the order in which they were last heard from.
        self._open: OrderedDict[Connection, None] = OrderedDict()
        # Those of them that have brought no request yet, oldest first.
        self._unused: dict[Connection, None] = {}

    @property
    def have_unsent_answers(self) -> bool:
        return any(connection.unsent_bytes for connection in list(self._open))

    def add(self, connection: "Connection") -> bool:
        """False if there is no room, since all the others are being answered."""
        if len(self._open) >= self._most:
            if not (waiting := self._find_least_needed()):
                return False
            self.remove(waiting)
            waiting.transport.abort()
        self._open[connection] = self._unused[connection] = None
        return True

    def hear_from(self, connection: "Connection") -> None:
        if connection in self._open:
            self._open.move_to_end(connection)
        if connection.cycle:
            self._unused.pop(connection, None)

    def remove(self, connection: "Connection") -> None:
        self._open.pop(connection, None)
        self._unused.pop(connection, None)

    async def keep_closing_silent_ones(self) -> None:
        while True:
            await asyncio.sleep(1)
            now = time.monotonic()
            for connection in list(self._open):
                connection.close_if_silent(now)

    def _find_least_needed(self) -> "Connection | None":
        """In a flood, one of the flood's own, since a real caller may be about to reuse the one that it keeps open."""
        if len(self._unused) > self._most // 4:
            return next(iter(self._unused))
        idle = next((each for each in self._open if each.is_idle), None)
        return idle or next((each for each in self._open if each.is_uploading), None)


class Connection(H11Protocol):
    """Unlike uvicorn's other protocol, h11 limits the size of the headers. `bodies.py` times the bodies."""

    def __init__(self, port: Connections, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._port = port
        # Bytes that trickle in don't put it off.
        self._request_due = time.monotonic() + FIRST_REQUEST_SECONDS
        self._last_unsent_bytes, self._unread_since = 0, time.monotonic()

    @property
    def unsent_bytes(self) -> int:
        return self.transport.get_write_buffer_size()

    @property
    def is_idle(self) -> bool:
        return (self.cycle is None or self.cycle.response_complete) and not self.unsent_bytes

    @property
    def is_uploading(self) -> bool:
        return self.conn.their_state is h11.SEND_BODY

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if not self._port.add(self):
            transport.write(_TOO_MANY)
            transport.close()

    def connection_lost(self, exc: Exception | None) -> None:
        self._port.remove(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._port.hear_from(self)

    def on_response_complete(self) -> None:
        self._request_due = time.monotonic() + KEEP_ALIVE_SECONDS
        super().on_response_complete()

    def close_if_silent(self, now: float) -> None:
        if not self.unsent_bytes or self.unsent_bytes != self._last_unsent_bytes:
            self._last_unsent_bytes, self._unread_since = self.unsent_bytes, now
        if (self.is_idle and now > self._request_due) or now > self._unread_since + _UNREAD_SECONDS:
            self.transport.abort()
