"""Reads a request's body, as JSON or as a form. Each limit applies while the body is still arriving."""

import asyncio
import json
import re
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from tempfile import SpooledTemporaryFile
from typing import Any

from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from .errors import ApiError, invalid, too_busy

MAX_BODY_BYTES = 64 * 2**20
MAX_PICTURES = 10
_MAX_HELD_BYTES = 2**30
_MAX_DEPTH = 32
_MAX_OUTLINE_BYTES = 64 * 2**10
_MAX_FILES, _MAX_FIELDS = 20, 100
_SILENT_SECONDS = 60
# Past this a body waits on disk, so one that turns out too large has cost no memory.
_IN_MEMORY_BYTES = 2**20
_COUNT = re.compile(rb'"n"\s*:\s*(\d{1,9})')

Fields = dict[str, Any]


def too_large() -> ApiError:
    message = f"A request's body must be at most {MAX_BODY_BYTES >> 20} MB; send a smaller photo"
    return ApiError(413, "body_too_large", message, headers={"Connection": "close"})


class Bodies:
    """Counts the bytes of all open requests, since each keeps its photos until it is answered."""

    def __init__(self) -> None:
        self._held = 0

    @asynccontextmanager
    async def holding(self, request: Request) -> AsyncIterator[Fields]:
        size = 0

        async def chunks() -> AsyncGenerator[bytes, None]:
            nonlocal size
            stream = request.stream()
            while (chunk := await _next_chunk(stream)) is not None:
                size += len(chunk)
                self._held += len(chunk)
                if size > MAX_BODY_BYTES:
                    raise too_large()
                if self._held > _MAX_HELD_BYTES:
                    raise too_busy("the server holds too many photos; retry after 5 s", 5)
                yield chunk

        try:
            is_form = request.headers.get("content-type", "").lower().startswith("multipart/form-data")
            yield await (_read_form(request, chunks()) if is_form else _read_json(chunks()))
        finally:
            self._held -= size


class JsonOutline:
    """A JSON text as it arrives, with each string cut short. That is enough to judge its nesting and its `n`."""

    def __init__(self) -> None:
        self._outline = bytearray()
        self._depth = 0
        self._open_escape = b""
        # What the open string may still add. None between strings.
        self._room: int | None = None

    def feed(self, chunk: bytes) -> None:
        chunk = (self._open_escape + chunk).replace(b"\\\\", b"__").replace(b'\\"', b"__")
        self._open_escape = b"\\" if chunk.endswith(b"\\") else b""
        start = len(self._outline)
        for number, piece in enumerate(chunk.removesuffix(self._open_escape).split(b'"')):
            if number:
                self._outline += b'"'
                self._room = 2 if self._room is None else None
            if self._room is None:
                self._follow_brackets(piece[:_MAX_OUTLINE_BYTES])
                self._outline += piece
            else:
                self._outline += piece[: self._room]
                self._room = max(0, self._room - len(piece))
            if len(self._outline) > _MAX_OUTLINE_BYTES:
                raise invalid(f"Outside its strings, the JSON must be at most {_MAX_OUTLINE_BYTES >> 10} KB")
        # From a little earlier, since a chunk can end anywhere.
        for count in _COUNT.findall(self._outline, max(0, start - 32)):
            _check_count(count.decode())

    def _follow_brackets(self, piece: bytes) -> None:
        for bracket in re.findall(rb"[][{}]", piece):
            self._depth += 1 if bracket in b"[{" else -1
            if self._depth > _MAX_DEPTH:
                raise invalid(f"The JSON must be nested at most {_MAX_DEPTH} deep")


class _FormParser(MultiPartParser):
    def on_part_end(self) -> None:
        super().on_part_end()
        name, value = self.items[-1]
        if name == "n" and isinstance(value, str):
            _check_count(value)


def _check_count(text: str) -> None:
    if re.fullmatch("[0-9]{1,9}", text) and int(text) > MAX_PICTURES:
        raise invalid(f"n must be from 1 to {MAX_PICTURES}", "n")


async def _next_chunk(stream: AsyncIterator[bytes]) -> bytes | None:
    try:
        return await asyncio.wait_for(anext(stream, None), _SILENT_SECONDS)
    except asyncio.TimeoutError:
        message = f"The request's body stopped arriving for {_SILENT_SECONDS} s"
        raise ApiError(408, "body_stalled", message, headers={"Connection": "close"}) from None


async def _read_json(chunks: AsyncIterator[bytes]) -> Fields:
    outline = JsonOutline()
    with SpooledTemporaryFile(_IN_MEMORY_BYTES) as file:
        async for chunk in chunks:
            outline.feed(chunk)
            file.write(chunk)
        file.seek(0)
        try:
            # The outline can't follow UTF-16, which `json` would take.
            fields = json.loads(file.read().decode("utf-8-sig"))
        except ValueError as error:
            raise invalid(f"The body must be JSON in UTF-8, or multipart/form-data: {str(error)[:200]}") from None
    if not isinstance(fields, dict):
        raise invalid('The JSON must be an object, such as {"prompt": "a lighthouse at dawn"}')
    return fields


async def _read_form(request: Request, chunks: AsyncGenerator[bytes, None]) -> Fields:
    parser = _FormParser(request.headers, chunks, max_files=_MAX_FILES, max_fields=_MAX_FIELDS)
    try:
        form = await parser.parse()
    except MultiPartException as error:
        raise invalid(f"The form can't be read: {error.message}") from None
    fields: Fields = {}
    try:
        for name, part in form.multi_items():
            name = name.removesuffix("[]")
            if name in fields:
                raise invalid(f"{name[:40]} was sent twice, and the server takes one", name[:40])
            # A browser sends a file that wasn't chosen as one with no name.
            fields[name] = part if isinstance(part, str) else await part.read() if part.filename or part.size else None
    finally:
        await form.close()
    return fields
