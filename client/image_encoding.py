"""Encodes a generated image as PNG, JPEG or WebP, and adds text to a PNG."""

import io
import json
from typing import Any

from PIL import Image
from PIL.PngImagePlugin import PngInfo, putchunk

_DEFAULT_QUALITY = 95
# The most pixels that each format can have along one side.
LONGEST_SIDES = {"png": 2**31 - 1, "jpeg": 65_500, "webp": 16_383}
# The signature and the chunk IHDR, which must come first.
_PNG_HEADER_BYTES = 33


def encode_image(image: Image.Image, file_format: str, quality: int | None = None) -> bytes:
    """Returns the file. `quality` runs from 0 to 100, and has no effect on PNG, which is lossless."""
    if quality is None:
        quality = _DEFAULT_QUALITY
    file = io.BytesIO()
    if file_format == "png":
        image.save(file, file_format, compress_level=3)
    else:
        image.save(file, file_format, quality=quality, subsampling=0)
    return file.getvalue()


def with_png_text(png: bytes, texts: dict[str, str]) -> bytes:
    """Returns the file with a text chunk for each key. It is not saved again, which takes seconds for a big photo."""
    info, chunks = PngInfo(), io.BytesIO()
    for key, text in texts.items():
        info.add_text(key, text)
    for kind, content, _ in info.chunks:
        putchunk(chunks, kind, content)
    return png[:_PNG_HEADER_BYTES] + chunks.getvalue() + png[_PNG_HEADER_BYTES:]


def png_with_settings(png: bytes, settings: dict[str, Any]) -> bytes:
    return with_png_text(png, {"parameters": json.dumps(settings)})
