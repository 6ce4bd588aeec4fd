"""Reads a body as JSON or as a form, and refuses one that is past a limit before the rest of it has arrived."""

import json
import re
from tempfile import SpooledTemporaryFile
from typing import Any

from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from ..errors import invalid
from .bodies import Chunks

MAX_PICTURES = 10
_MAX_DEPTH = 32
_MAX_OUTLINE_BYTES = 64 * 2**10
_MAX_FILES, _MAX_FIELDS = 20, 100
# Past this a body waits on disk, so one that turns out too large has cost no memory.
_IN_MEMORY_BYTES = 2**20
_COUNT = re.compile(rb'"n"\s*:\s*(\d{1,9})')

Fields = dict[str, Any]


async def read_fields(request: Request, chunks: Chunks) -> Fields:
    is_form = request.headers.get("content-type", "").lower().startswith("multipart/form-data")
    return await (_read_form(request, chunks) if is_form else read_json(chunks))


async def read_json(chunks: Chunks) -> Fields:
    return (await read_json_and_rest(chunks, None))[0]


async def read_json_and_rest(chunks: Chunks, json_bytes: int | None) -> tuple[Fields, memoryview]:
    """The body's first bytes are JSON: so many, or with None, all."""
    outline = JsonOutline()
    with SpooledTemporaryFile(_IN_MEMORY_BYTES) as file:
        async for chunk in chunks:
            outline.feed(chunk if json_bytes is None else chunk[: max(0, json_bytes - file.tell())])
            file.write(chunk)
        size = file.tell()
        file.seek(0)
        try:
            # The outline can't follow UTF-16, which `json` would take.
            fields = json.loads(file.read(size if json_bytes is None else min(size, json_bytes)).decode("utf-8-sig"))
        except ValueError as error:
            raise invalid(f"The body must be JSON in UTF-8: {str(error)[:200]}") from None
        if not isinstance(fields, dict):
            raise invalid('The JSON must be an object, such as {"prompt": "a lighthouse at dawn"}')
        return fields, memoryview(file.read())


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


async def _read_form(request: Request, chunks: Chunks) -> Fields:
    parser = _FormParser(request.headers, chunks, max_files=_MAX_FILES, max_fields=_MAX_FIELDS)
    try:
        form = await parser.parse()
    except MultiPartException as error:
        raise invalid(f"The form can't be read: {error.message}") from None
    values: dict[str, list[str | bytes | None]] = {}
    try:
        for name, part in form.multi_items():
            # A browser sends a file that wasn't chosen as one with no name.
            value = part if isinstance(part, str) else await part.read() if part.filename or part.size else None
            # OpenAI's SDKs write a list as `name[]`, and an object as `name[key]`.
            values.setdefault(name.partition("[")[0], []).append(value)
    finally:
        await form.close()
    return {name: each[0] if len(each) == 1 else each for name, each in values.items()}
