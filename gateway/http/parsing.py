"""Reads a body as JSON or as a form, and rejects one that is past a limit before the rest of it has arrived."""

import json
import re
from collections.abc import Collection
from tempfile import SpooledTemporaryFile
from typing import Any

from python_multipart.multipart import parse_options_header
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from ..errors import bad_request
from .bodies import Chunks

# The limit on `n`, which is checked while the body is arriving.
MAX_IMAGES = 10
_MAX_DEPTH = 32
_MAX_OUTLINE_BYTES = 64 * 2**10
_MAX_FILES = 20
MAX_FIELDS = 100
# Past this a body waits on disk, so one that turns out too large has cost no memory.
IN_MEMORY_BYTES = 2**20
_N_FIELD = re.compile(rb'"n"\s*:\s*(\d{1,9})')
# How OpenAI's SDKs write `extra` in a form: `extra[key]`, `extra[key][inner]`, or for a list, `extra[key][]`.
_EXTRA_MEMBER = re.compile(rf"extra((?:\[[^][]+\]){{1,{_MAX_DEPTH}}})(\[\])?")

Fields = dict[str, Any]


async def read_fields(request: Request, chunks: Chunks) -> Fields:
    """Reads a multipart form, or with any other content type, a JSON object."""
    if request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        return await _read_form(request, chunks)
    return await read_json(chunks)


async def read_json(chunks: Chunks) -> Fields:
    fields, _ = await read_json_and_rest(chunks, None)
    return fields


async def read_json_and_rest(chunks: Chunks, json_bytes: int | None) -> tuple[Fields, memoryview]:
    """Returns the JSON object in the body's first `json_bytes`, and the bytes after it. None means the whole body."""
    outline = JsonOutline()
    with SpooledTemporaryFile(IN_MEMORY_BYTES) as file:
        async for chunk in chunks:
            if json_bytes is None:
                outline.feed(chunk)
            else:
                outline.feed(chunk[: max(0, json_bytes - file.tell())])
            file.write(chunk)
        json_size = file.tell()
        if json_bytes is not None:
            json_size = min(json_size, json_bytes)
        file.seek(0)
        try:
            # It is decoded here, since `json` would also accept UTF-16, which the outline can't check.
            fields = json.loads(file.read(json_size).decode("utf-8-sig"))
        except ValueError as error:
            raise bad_request(f"The body must be JSON in UTF-8: {str(error)[:200]}") from None
        if not isinstance(fields, dict):
            raise bad_request('The JSON must be an object, such as {"prompt": "a lighthouse at dawn"}')
        return fields, memoryview(file.read())


class JsonOutline:
    """Checks a JSON text's nesting, size and `n` while it is arriving, which `json` can't do.

    It keeps an outline of the text, in which each string is cut to two bytes. That is enough to find the key "n".
    Nested strings are left empty, since a key of `extra` may have any name.
    """

    def __init__(self) -> None:
        self._outline = bytearray()
        self._depth = 0
        # A backslash at the end of the last chunk, which escapes the first byte of the next.
        self._open_escape = b""
        # How many more bytes of the current string go into the outline. It is None between strings.
        self._string_bytes_left: int | None = None

    def feed(self, chunk: bytes) -> None:
        """Takes the next chunk of the text, and raises ApiError if the text is now past a limit."""
        # With the escapes blanked out, each quote that is left starts or ends a string.
        chunk = (self._open_escape + chunk).replace(b"\\\\", b"__").replace(b'\\"', b"__")
        self._open_escape = b"\\" if chunk.endswith(b"\\") else b""
        start = len(self._outline)
        for number, piece in enumerate(chunk.removesuffix(self._open_escape).split(b'"')):
            if number > 0:
                self._outline += b'"'
                if self._string_bytes_left is None:
                    self._string_bytes_left = 2 if self._depth == 1 else 0
                else:
                    self._string_bytes_left = None
            if self._string_bytes_left is None:
                self._track_depth(piece[:_MAX_OUTLINE_BYTES])
                self._outline += piece
            else:
                self._outline += piece[: self._string_bytes_left]
                self._string_bytes_left = max(0, self._string_bytes_left - len(piece))
            if len(self._outline) > _MAX_OUTLINE_BYTES:
                raise bad_request(f"Outside its strings, the JSON must be at most {_MAX_OUTLINE_BYTES >> 10} KB")
        # The search starts a little before this chunk, since a chunk can end anywhere.
        for count in _N_FIELD.findall(self._outline, max(0, start - 32)):
            _check_image_count(count.decode())

    def _track_depth(self, piece: bytes) -> None:
        for bracket in re.findall(rb"[][{}]", piece):
            self._depth += 1 if bracket in b"[{" else -1
            if self._depth > _MAX_DEPTH:
                raise bad_request(f"The JSON must be nested at most {_MAX_DEPTH} deep")


class _FormParser(MultiPartParser):
    """Starlette's parser, which here checks `n` as soon as that field has arrived."""

    always_files: Collection[str] = ()

    def on_headers_finished(self) -> None:
        # Starlette reads a part that has no file name as text, of at most 1 MB.
        _, options = parse_options_header(self._current_part.content_disposition)
        if options.get(b"name", b"").decode("latin-1") in self.always_files and b"filename" not in options:
            self._current_part.content_disposition = b'form-data; name="%b"; filename="-"' % options[b"name"]
        super().on_headers_finished()

    def on_part_end(self) -> None:
        super().on_part_end()
        name, value = self.items[-1]
        if name == "n" and isinstance(value, str):
            _check_image_count(value)


def _check_image_count(text: str) -> None:
    if re.fullmatch("[0-9]{1,9}", text) and int(text) > MAX_IMAGES:
        raise bad_request(f"n must be from 1 to {MAX_IMAGES}", "n")


async def _read_form(request: Request, chunks: Chunks) -> Fields:
    """Reads a multipart form. A file becomes bytes, and a field that was sent several times becomes a list."""
    values: dict[str, list[Any]] = {}
    extra: Fields = {}
    for name, value in await read_form_parts(request, chunks):
        if name.startswith("extra["):
            _add_member(extra, name, value)
        else:
            # OpenAI's SDKs write a list as `name[]`, and an object as `name[key]`.
            values.setdefault(name.partition("[")[0], []).append(value)
    if extra:
        values.setdefault("extra", []).append(extra)
    return {name: each[0] if len(each) == 1 else each for name, each in values.items()}


def _add_member(extra: Fields, name: str, value: object) -> None:
    """Puts a form's field such as `extra[style][name]` in its place in `extra`."""
    error = bad_request(f"{name[:40]!r} has no clear place in extra; send extra as one field of JSON text", "extra")
    member = _EXTRA_MEMBER.fullmatch(name)
    if not member or not isinstance(value, str):
        raise error
    *parents, key = member[1][1:-1].split("][")
    for parent in parents:
        extra = extra.setdefault(parent, {})
        if not isinstance(extra, dict):
            raise error
    if member[2] and isinstance(extra.setdefault(key, []), list):
        extra[key].append(value)
    elif key in extra:
        raise error
    else:
        extra[key] = value


async def read_form_parts(
    request: Request, chunks: Chunks, always_files: Collection[str] = ()
) -> list[tuple[str, str | bytes | None]]:
    """Returns each part's name and value. A file is bytes, and so is any part that `always_files` names."""
    parser = _FormParser(request.headers, chunks, max_files=_MAX_FILES, max_fields=MAX_FIELDS)
    parser.always_files = always_files
    try:
        form = await parser.parse()
    except MultiPartException as error:
        raise bad_request(f"The form can't be read: {error.message}") from None
    try:
        return [(name, await _read_part(part)) for name, part in form.multi_items()]
    finally:
        await form.close()


async def _read_part(part: str | UploadFile) -> str | bytes | None:
    if isinstance(part, str):
        return part
    # For a file input in which nothing was chosen, a browser sends an empty file with no name.
    if not part.filename and not part.size:
        return None
    return await part.read()
