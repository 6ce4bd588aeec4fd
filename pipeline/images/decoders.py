"""Decodes an opened file's pixels, where Pillow's own `load` would refuse it or take too much memory."""

import io
import math
import threading
from contextlib import suppress

import numpy as np
from PIL import Image, JpegImagePlugin

from ...client.fields import MAX_IMAGE_PIXELS, MAX_PHONE_IMAGE_PIXELS

# The server always has it. A notebook or a benchmark can do without HEIF.
with suppress(ModuleNotFoundError):
    import pillow_heif

    pillow_heif.register_heif_opener()

# A phone's photo with more pixels is decoded at a half or a quarter of its sides. That leaves at least 12 million.
_MOST_PIXELS_DECODED_WHOLE = 50_000_000
# The decoder holds all of a progressive JPEG's samples, in 2 bytes each, however small an image it is asked for.
_MOST_PROGRESSIVE_SAMPLES = 390_000_000
_JPEG_END = b"\xff\xd9"
_JPEG_RESTARTS = [bytes([0xFF, code]) for code in range(0xD0, 0xD8)]
# Any bytes but 0xff, which would start a marker.
_NOISE = bytes(97 * number % 255 for number in range(1, 256))
# Reducing a HEIF or a progressive JPEG still takes up to 0.9 GB for a moment.
_one_at_a_time = threading.Lock()


def most_pixels(image: Image.Image) -> int:
    """The pixel limit for this file. It is higher for one that can be decoded at a reduced size in under 1 GB."""
    if image.format == "HEIF":
        is_as_phones_save = (image.mode, image.info.get("bit_depth"), image.info.get("chroma")) == ("RGB", 8, 420)
        return MAX_PHONE_IMAGE_PIXELS if is_as_phones_save else MAX_IMAGE_PIXELS
    if not isinstance(image, JpegImagePlugin.JpegImageFile):
        return MAX_IMAGE_PIXELS
    if not image.info.get("progressive"):
        return MAX_PHONE_IMAGE_PIXELS
    # Colours may be stored for fewer pixels than brightness is.
    samples = [max(1, across * down) for _, across, down, _ in image.layer] or [1]
    fitting = _MOST_PROGRESSIVE_SAMPLES * max(samples) // sum(samples)
    return max(MAX_IMAGE_PIXELS, min(MAX_PHONE_IMAGE_PIXELS, fitting))


def decode_pixels(image: Image.Image, file: bytes, is_whole: bool = False) -> Image.Image:
    """Decodes `image`, which is `file` opened. The result keeps its EXIF block and colour profile.

    With `is_whole`, it is reduced only if it has more pixels than a file of any other format may.
    """
    if is_whole and image.width * image.height <= MAX_IMAGE_PIXELS:
        return _decode(image, file, 1)
    excess = image.width * image.height / _MOST_PIXELS_DECODED_WHOLE
    if excess <= 1 or most_pixels(image) == MAX_IMAGE_PIXELS:
        return _decode(image, file, 1)
    with _one_at_a_time:
        return _decode(image, file, 2 if excess <= 3 else 4)


def _decode(image: Image.Image, file: bytes, reduction: int) -> Image.Image:
    if isinstance(image, JpegImagePlugin.JpegImageFile):
        return _decode_jpeg(file, reduction)
    if reduction > 1:
        reduced = _reduce_heif(file, reduction)
        reduced.info = image.info
        return reduced
    image.load()
    return image


def _decode_jpeg(file: bytes, reduction: int) -> Image.Image:
    """Decodes a JPEG, even one without its end marker, which some cameras and apps leave out.

    Once the marker is added, the decoder would also fill in whatever pixels a truncated file lacks. So the file is
    decoded again with noise before the marker, which makes no difference only if no pixel is lacking.
    """

    def decode(data: bytes) -> Image.Image:
        image = Image.open(io.BytesIO(data), formats=["JPEG"])
        image.draft(None, (max(1, image.width // reduction), max(1, image.height // reduction)))
        image.load()
        return image

    try:
        return decode(file)
    except OSError:
        start = file.removesuffix(b"\xff")
        image = decode(start + _JPEG_END)
        # If the file was cut just before a restart marker, the decoder passes over all that comes before that one.
        last_restart = max(range(-1, 7), key=lambda number: start.rfind(_JPEG_RESTARTS[number]))
        noise = _NOISE + _JPEG_RESTARTS[last_restart + 1] + _NOISE
        if image.tobytes() != decode(start + noise + _JPEG_END).tobytes():
            raise
        return image


def _reduce_heif(file: bytes, reduction: int) -> Image.Image:
    """Shrinks a HEIF a strip at a time, since Pillow's copy of the whole would take 4 bytes a pixel more."""
    pixels = np.asarray(pillow_heif.open_heif(file))
    height, width, _ = pixels.shape
    reduced = Image.new("RGB", (math.ceil(width / reduction), math.ceil(height / reduction)))
    strip = 64 * reduction
    for top in range(0, height, strip):
        reduced.paste(Image.fromarray(pixels[top : top + strip]).reduce(reduction), (0, top // reduction))
    return reduced
