"""Receives request bodies, within limits on their size and speed. Each limit applies while a body is arriving."""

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
from ..errors import ApiError, ServerFullError, bad_request

T = TypeVar("T")
Chunks = AsyncGenerator[bytes, None]
# Parses a body from its chunks.
Reader = Callable[[Request, Chunks], Awaitable[T]]

MAX_BODY_BYTES = 64 * 2**20
# The budget for all the bodies that are arriving, which wait on disk. Those in memory have a second one of this size.
_MAX_HELD_BYTES = 2**30
# A body with no input image is smaller than this. It isn't counted, so no number of uploads can crowd it out.
_SMALL_BYTES = 128 * 2**10
_STALL_SECONDS = 60
# After its first minute, a body must keep up this average.
_MIN_BYTES_PER_SECOND = 1000


def body_too_large_error() -> ApiError:
    message = f"A request's body must be at most {MAX_BODY_BYTES >> 20} MB; send a smaller photo"
    return ApiError(413, "body_too_large", message, headers={"Connection": "close"})


@dataclass(eq=False)
class _Body:
    """Records how much of one request's body has arrived, and when."""

    size: int = 0
    started_at: float = field(default_factory=time.monotonic)
    arrived_at: float = math.inf
    # This is resolved when the upload is evicted in favour of a later one.
    evicted: asyncio.Future[None] = field(default_factory=asyncio.Future)


class BodyLimiter:
    """Limits the bytes of all open requests together, since each keeps its input images until it is answered."""

    def __init__(self) -> None:
        self._arriving: set[_Body] = set()
        self._arrived: set[_Body] = set()

    @property
    def earliest_arrival(self) -> float:
        """When the oldest open request had fully arrived. It is infinite if there is none."""
        return min((body.arrived_at for body in list(self._arrived)), default=math.inf)

    @asynccontextmanager
    async def hold(self, request: Request, read: Reader[T]) -> AsyncIterator[T]:
        """Yields what `read` parses from the body, whose bytes count against the budget until the block ends."""
        body = _Body()
        try:
            yield await read(request, self._chunks(request, body))
        finally:
            self._arriving.discard(body)
            self._arrived.discard(body)

    async def _chunks(self, request: Request, body: _Body) -> Chunks:
        """Yields the body's decompressed chunks, and raises as soon as it is past a limit."""
        stream = request.stream()
        decompress = _decompressor(request.headers.get("content-encoding", "identity"))
        while (received := await _next_chunk(stream, body)) is not None:
            for chunk in decompress(received):
                body.size += len(chunk)
                if body.size > MAX_BODY_BYTES:
                    raise body_too_large_error()
                if body.size > _SMALL_BYTES:
                    self._count_upload(body)
                yield chunk
        self._arriving.discard(body)
        if body.size > _SMALL_BYTES and _large_bytes(self._arrived) + body.size > _MAX_HELD_BYTES:
            raise _over_budget_error()
        body.arrived_at = time.monotonic()
        self._arrived.add(body)

    def _count_upload(self, body: _Body) -> None:
        """Counts an arriving body. Past the budget, the oldest uploads are evicted, so slow ones can't block others."""
        if body.evicted.done():
            raise _over_budget_error()
        self._arriving.add(body)
        while _large_bytes(self._arriving) > _MAX_HELD_BYTES:
            slowest = min(self._arriving, key=lambda each: each.started_at)
            self._arriving.remove(slowest)
            slowest.evicted.set_result(None)


def _large_bytes(bodies: set[_Body]) -> int:
    return sum(body.size for body in bodies if body.size > _SMALL_BYTES)


def _over_budget_error() -> ApiError:
    return ServerFullError(retry_later_error("the server holds too many photos", Reason.OVERLOADED))


async def _next_chunk(stream: AsyncIterator[bytes], body: _Body) -> bytes | None:
    """Returns the next chunk, or None at the end. It raises if the upload is too slow, or is evicted meanwhile."""
    too_slow_at = body.started_at + _STALL_SECONDS + body.size / _MIN_BYTES_PER_SECOND
    timeout = min(_STALL_SECONDS, too_slow_at - time.monotonic())
    chunk = asyncio.ensure_future(anext(stream, None))
    try:
        chunk_or_eviction: list[asyncio.Future[Any]] = [chunk, body.evicted]
        await asyncio.wait(chunk_or_eviction, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        if chunk.done():
            return chunk.result()
    finally:
        chunk.cancel()
    if body.evicted.done():
        raise _over_budget_error()
    message = f"The request's body stopped for {_STALL_SECONDS} s, or came at under 1 KB a second"
    raise ApiError(408, "body_stalled", message, headers={"Connection": "close"})


def _decompressor(encoding: str) -> Callable[[bytes], Iterator[bytes]]:
    """Returns a function that decompresses each chunk, since Triton's clients can compress their bodies.

    That function yields small pieces, so that a body which is too large is rejected before much of it is unpacked.
    """
    if encoding.lower() == "identity":
        return lambda chunk: iter([chunk])
    if encoding.lower() not in ("gzip", "deflate"):
        raise ApiError(415, "unknown_encoding", "Content-Encoding must be gzip or deflate, or left out")
    # With 32 added, zlib accepts the header of either format.
    unpacker = zlib.decompressobj(32 + zlib.MAX_WBITS)

    def decompress(chunk: bytes) -> Iterator[bytes]:
        try:
            while piece := unpacker.decompress(chunk, 2**20):
                yield piece
                chunk = unpacker.unconsumed_tail
        except zlib.error:
            raise bad_request(f"The body is not valid {encoding}") from None
        if unpacker.unused_data:
            raise bad_request(f"The body goes on after its {encoding} data ends")

    return decompress
