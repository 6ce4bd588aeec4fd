"""Encodes a generated image as PNG, JPEG or WebP."""

import io

from PIL import Image

_DEFAULT_QUALITY = 95
# The most pixels that each format can have along one side.
LONGEST_SIDES = {"png": 2**31 - 1, "jpeg": 65_500, "webp": 16_383}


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
