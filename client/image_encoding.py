"""From a picture to its file."""

import io

from PIL import Image

_DEFAULT_QUALITY = 95


def encode_image(picture: Image.Image, file_format: str, quality: int | None = None) -> bytes:
    """`quality` runs from 0 to 100. PNG loses nothing, and has none."""
    file = io.BytesIO()
    if file_format == "png":
        picture.save(file, file_format, compress_level=3)
    else:
        picture.save(file, file_format, quality=_DEFAULT_QUALITY if quality is None else quality, subsampling=0)
    return file.getvalue()
