"""Adds the limits on connections that uvicorn lacks: how many may be open, and how long one may be idle."""

import asyncio
import resource
import time
from collections import OrderedDict
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

# How long a new connection has to send its request line and headers.
FIRST_REQUEST_SECONDS = 20
# This is longer than a proxy or an SDK keeps an idle connection, so that it never sends on one that is closing.
KEEP_ALIVE_SECONDS = 75
# How long a caller may go without reading any more of a response.
_UNREAD_SECONDS = 60
_MAX_CONNECTIONS = 4096
_WANTED_FILES = 65536
# The rest of the process needs files too: to supervise Triton, for uploads on disk, and for closing connections.
_SPARE_FILES = 384
# `ops serve` has two gateways in one process.
_PORTS = 2
_TOO_MANY_RESPONSE = (
    b"HTTP/1.1 503 Service Unavailable\r\nRetry-After: 5\r\nConnection: close\r\nContent-Length: 0\r\n\r\n"
)


def max_connections() -> int:
    """Returns how many connections one port may have. It first raises the limit of open files, often only 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return _MAX_CONNECTIONS
    wanted = _WANTED_FILES
    if hard != resource.RLIM_INFINITY:
        wanted = min(wanted, hard)
    soft = max(soft, wanted)
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return max(16, min(_MAX_CONNECTIONS, (soft - _SPARE_FILES) // _PORTS))


class ConnectionLimiter:
    """Tracks one port's connections. At the limit, a new one evicts one that is idle or still uploading."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        # The one that has gone longest without sending anything is first.
        self._open: OrderedDict[LimitedConnection, None] = OrderedDict()
        # The open ones that have sent no request yet, oldest first.
        self._unused: dict[LimitedConnection, None] = {}

    @property
    def has_unsent_responses(self) -> bool:
        return any(connection.unsent_bytes for connection in list(self._open))

    def add(self, connection: "LimitedConnection") -> bool:
        """Registers a new connection. Returns False if the port is full, and all the others are being answered."""
        if len(self._open) >= self._limit:
            evicted = self._choose_eviction()
            if evicted is None:
                return False
            self.remove(evicted)
            evicted.transport.abort()
        self._open[connection] = self._unused[connection] = None
        return True

    def mark_active(self, connection: "LimitedConnection") -> None:
        if connection in self._open:
            self._open.move_to_end(connection)
        if connection.cycle:
            self._unused.pop(connection, None)

    def remove(self, connection: "LimitedConnection") -> None:
        self._open.pop(connection, None)
        self._unused.pop(connection, None)

    async def enforce_timeouts(self) -> None:
        """Closes the connections that have timed out, once a second, until it is cancelled."""
        while True:
            await asyncio.sleep(1)
            now = time.monotonic()
            for connection in list(self._open):
                connection.close_if_timed_out(now)

    def _choose_eviction(self) -> "LimitedConnection | None":
        """Returns the connection that is needed least: an idle one, or else one that is still uploading."""
        # Many unused connections mean a flood. One of those goes, since a real caller may be about to reuse its own.
        if len(self._unused) > self._limit // 4:
            return next(iter(self._unused))
        idle = next((each for each in self._open if each.is_idle), None)
        return idle or next((each for each in self._open if each.is_uploading), None)


class LimitedConnection(H11Protocol):
    """uvicorn's protocol for one connection, with timeouts added. Those for a request's body are in `bodies.py`.

    It builds on h11, which limits the size of the headers, as uvicorn's other protocol does not.
    """

    def __init__(self, limiter: ConnectionLimiter, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._limiter = limiter
        # Bytes that trickle in don't extend this deadline.
        self._request_deadline = time.monotonic() + FIRST_REQUEST_SECONDS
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
        if not self._limiter.add(self):
            transport.write(_TOO_MANY_RESPONSE)
            transport.close()

    def connection_lost(self, exc: Exception | None) -> None:
        self._limiter.remove(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._limiter.mark_active(self)

    def on_response_complete(self) -> None:
        self._request_deadline = time.monotonic() + KEEP_ALIVE_SECONDS
        super().on_response_complete()

    def close_if_timed_out(self, now: float) -> None:
        """Closes the connection if its next request is overdue, or its caller has stopped reading a response."""
        if not self.unsent_bytes or self.unsent_bytes != self._last_unsent_bytes:
            self._last_unsent_bytes, self._unread_since = self.unsent_bytes, now
        if (self.is_idle and now > self._request_deadline) or now > self._unread_since + _UNREAD_SECONDS:
            self.transport.abort()
