"""Takes in requests' bodies. Each limit applies while a body is still arriving."""

import asyncio
import math
import time
import zlib
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from starlette.requests import Request

from ...client.errors import Reason, retry_later_error
from ..errors import ApiError, ServerFullError, invalid

T = TypeVar("T")
Chunks = AsyncGenerator[bytes, None]
Reader = Callable[[Request, Chunks], Awaitable[T]]

MAX_BODY_BYTES = 64 * 2**20
# In all the bodies that are arriving, which wait on disk; and as much again in those that have, which are in memory.
_MAX_HELD_BYTES = 2**30
# A body that has no photo is smaller. It isn't counted, so no number of photos can crowd it out.
_SMALL_BYTES = 128 * 2**10
_SILENT_SECONDS = 60
# After that first minute, on average.
_LEAST_BYTES_A_SECOND = 1000


def too_large() -> ApiError:
    message = f"A request's body must be at most {MAX_BODY_BYTES >> 20} MB; send a smaller photo"
    return ApiError(413, "body_too_large", message, headers={"Connection": "close"})


@dataclass(eq=False)
class _Body:
    size: int = 0
    started_at: float = field(default_factory=time.monotonic)
    arrived_at: float = math.inf
    # Set when it must make room for a later upload.
    dropped: asyncio.Future[None] = field(default_factory=asyncio.Future)


class Bodies:
    """Counts the bytes of all open requests, since each keeps its photos until it is answered."""

    def __init__(self) -> None:
        self._arriving: set[_Body] = set()
        self._arrived: set[_Body] = set()

    @property
    def earliest_arrival(self) -> float:
        """Of the open requests."""
        return min((body.arrived_at for body in list(self._arrived)), default=math.inf)

    @asynccontextmanager
    async def holding(self, request: Request, read: Reader[T]) -> AsyncIterator[T]:
        body = _Body()
        try:
            yield await read(request, self._chunks(request, body))
        finally:
            self._arriving.discard(body)
            self._arrived.discard(body)

    async def _chunks(self, request: Request, body: _Body) -> Chunks:
        stream, decompress = request.stream(), _decompressor(request.headers.get("content-encoding", "identity"))
        while (received := await _next_chunk(stream, body)) is not None:
            for chunk in decompress(received):
                body.size += len(chunk)
                if body.size > MAX_BODY_BYTES:
                    raise too_large()
                if body.size > _SMALL_BYTES:
                    self._make_room_for(body)
                yield chunk
        self._arriving.discard(body)
        if body.size > _SMALL_BYTES and _large_bytes(self._arrived) + body.size > _MAX_HELD_BYTES:
            raise _too_many_photos()
        body.arrived_at = time.monotonic()
        self._arrived.add(body)

    def _make_room_for(self, body: _Body) -> None:
        """The upload that has taken longest goes, so that a few which hardly move can't keep all others out."""
        if body.dropped.done():
            raise _too_many_photos()
        self._arriving.add(body)
        while _large_bytes(self._arriving) > _MAX_HELD_BYTES:
            slowest = min(self._arriving, key=lambda each: each.started_at)
            self._arriving.remove(slowest)
            slowest.dropped.set_result(None)


def _large_bytes(bodies: set[_Body]) -> int:
    return sum(body.size for body in bodies if body.size > _SMALL_BYTES)


def _too_many_photos() -> ApiError:
    return ServerFullError(retry_later_error("the server holds too many photos", Reason.OVERLOADED))


async def _next_chunk(stream: AsyncIterator[bytes], body: _Body) -> bytes | None:
    too_slow_at = body.started_at + _SILENT_SECONDS + body.size / _LEAST_BYTES_A_SECOND
    patience = min(_SILENT_SECONDS, too_slow_at - time.monotonic())
    chunk = asyncio.ensure_future(anext(stream, None))
    try:
        waited_for: list[asyncio.Future[Any]] = [chunk, body.dropped]
        await asyncio.wait(waited_for, timeout=patience, return_when=asyncio.FIRST_COMPLETED)
        if chunk.done():
            return chunk.result()
    finally:
        chunk.cancel()
    if body.dropped.done():
        raise _too_many_photos()
    message = f"The request's body stopped for {_SILENT_SECONDS} s, or came at under 1 KB a second"
    raise ApiError(408, "body_stalled", message, headers={"Connection": "close"})


def _decompressor(encoding: str) -> Callable[[bytes], Iterator[bytes]]:
    """Triton's clients can compress. It gives pieces, so that a body is refused before much of it is unpacked."""
    if encoding.lower() == "identity":
        return lambda chunk: iter([chunk])
    if encoding.lower() not in ("gzip", "deflate"):
        raise ApiError(415, "unknown_encoding", "Content-Encoding must be gzip or deflate, or left out")
    # These bits take either one's header.
    unpacker = zlib.decompressobj(32 + zlib.MAX_WBITS)

    def decompress(chunk: bytes) -> Iterator[bytes]:
        try:
            while piece := unpacker.decompress(chunk, 2**20):
                yield piece
                chunk = unpacker.unconsumed_tail
        except zlib.error:
            raise invalid(f"The body is not valid {encoding}") from None
        if unpacker.unused_data:
            raise invalid(f"The body goes on after its {encoding} data ends")

    return decompress
