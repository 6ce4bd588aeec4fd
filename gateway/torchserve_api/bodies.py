"""Reads a prediction's body into fields. A body that is no form and no JSON object is the field `body`."""

import asyncio
import re
from tempfile import SpooledTemporaryFile
from urllib.parse import unquote_to_bytes

from starlette.requests import Request

from ..errors import bad_request
from ..http.bodies import Chunks
from ..http.parsing import IN_MEMORY_BYTES, MAX_FIELDS, Fields, read_form_parts, read_json
from .requests import IMAGE_FIELDS, as_text

_HEAD_BYTES = 256
# No image file starts like either of these: each has a control character among its first bytes.
_JSON_START = re.compile(rb"(\xef\xbb\xbf)?\s*[{\[]")
_URLENCODED_HEAD = re.compile(rb"[\w.%+\[\]-]{1,64}=[^\x00-\x08]*")
# Each piece ends before a `%`, so that no escape is cut in two.
_URLENCODED_PIECE = re.compile(rb".{1,65536}[^%]*", re.DOTALL)


async def read_prediction(request: Request, chunks: Chunks) -> Fields:
    """Of a field that is sent several times, the last counts, as in TorchServe.

    The content type alone doesn't tell what a body is, since `curl --data-binary` calls a photo a URL-encoded form.
    """
    content_type = request.headers.get("content-type", "").lower()
    if content_type.startswith("multipart/form-data") and "boundary" in content_type:
        return dict(await read_form_parts(request, chunks, always_files=IMAGE_FIELDS))
    head, chunks = await _peek(chunks)
    if not head:
        return {}
    if _JSON_START.match(head):
        return await read_json(chunks)
    body = await _read_all(chunks)
    if content_type.startswith("application/x-www-form-urlencoded") and _URLENCODED_HEAD.fullmatch(head):
        return await asyncio.to_thread(_parse_urlencoded, body)
    return {"body": body}


async def _peek(chunks: Chunks) -> tuple[bytes, Chunks]:
    """Returns the body's first bytes, and all of its chunks."""
    start = b""
    while len(start) < _HEAD_BYTES and (chunk := await anext(chunks, None)) is not None:
        start += chunk

    async def all_chunks() -> Chunks:
        yield start
        async for chunk in chunks:
            yield chunk

    return start[:_HEAD_BYTES], all_chunks()


async def _read_all(chunks: Chunks) -> bytes:
    with SpooledTemporaryFile(IN_MEMORY_BYTES) as file:
        async for chunk in chunks:
            file.write(chunk)
        file.seek(0)
        return file.read()


def _parse_urlencoded(body: bytes) -> Fields:
    """Keeps a photo as bytes. The usual parsers would decode it as text, in many times its size of memory."""
    if body.count(b"&") >= MAX_FIELDS:
        raise bad_request(f"The form can't be read: it has more than {MAX_FIELDS} fields")
    fields: Fields = {}
    for pair in filter(None, body.split(b"&")):
        quoted_name, _, quoted_value = pair.partition(b"=")
        name, value = _unquote(quoted_name).decode(errors="replace"), _unquote(quoted_value)
        fields[name] = value if name in IMAGE_FIELDS else as_text(name, value)
    return fields


def _unquote(quoted: bytes) -> bytes:
    return b"".join(unquote_to_bytes(piece[0].replace(b"+", b" ")) for piece in _URLENCODED_PIECE.finditer(quoted))
