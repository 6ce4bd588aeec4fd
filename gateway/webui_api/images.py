"""Opens the images that the gateway itself must look into: a mask and its photo, or a PNG for its text."""

import asyncio
import io
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import numpy as np
import pillow_heif
import pybase64
from PIL import Image, ImageCms, ImageOps

from ..errors import ApiError, bad_request

T = TypeVar("T")

MAX_PIXELS = 25_000_000
# Not all that Pillow knows: for EPS, say, it runs Ghostscript.
_FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "HEIF", "GIF", "TIFF", "BMP")
# The largest photo takes about half a GB while it is worked on, so few are at once.
_threads = ThreadPoolExecutor(2, thread_name_prefix="webui-images")

pillow_heif.register_heif_opener()


async def in_image_thread(function: Callable[..., T], *arguments: Any) -> T:
    return await asyncio.get_running_loop().run_in_executor(_threads, function, *arguments)


@contextmanager
def open_image(field: str, text: bytes) -> Iterator[Image.Image]:
    """Opens base64 or a data URL, and turns any failure inside the block into an error that names the field."""
    too_large = bad_request(f"{field} must have at most {MAX_PIXELS // 10**6} megapixels here; scale it down", field)
    try:
        digits = text.rpartition(b",")[2].translate(bytes.maketrans(b"-_", b"+/"), b"= \t\r\n")
        file = pybase64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
        image = Image.open(io.BytesIO(file), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise too_large
        yield image
    except Image.DecompressionBombError:
        raise too_large from None
    except (ApiError, MemoryError):
        raise
    except Exception:  # Pillow's codecs raise nearly every kind of error on a damaged file.
        message = f"{field} is not a whole image in base64 or a data URL (links are not fetched)"
        raise bad_request(message, field) from None


def read_photo(text: bytes) -> Image.Image:
    """Returns it as a viewer shows it: upright, in sRGB, and with any transparency on white."""
    with open_image("init_images", text) as opened:
        image = _upright_in_8_bits(opened)
        photo = _in_srgb(image, opened.info.get("icc_profile"))
        if image.has_transparency_data:
            photo = Image.composite(photo, Image.new("RGB", photo.size, "white"), image.convert("RGBA"))
    # Its metadata may say where it was taken.
    photo.info = {}
    return photo


def read_mask(text: bytes) -> Image.Image:
    """Returns it in black and white. As in WebUI, white is what was opaque, or if all was, what was white."""
    with open_image("mask", text) as opened:
        image = _upright_in_8_bits(opened).convert("RGBA")
    alpha = image.getchannel("A")
    return black_and_white(alpha if alpha.getextrema() != (255, 255) else image.convert("L"))


def black_and_white(grey: Image.Image) -> Image.Image:
    return grey.point(lambda level: 255 * (level >= 128))


def _upright_in_8_bits(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    # Pillow's own conversion clips at 255, which turns 16-bit grey white.
    if image.mode.startswith("I;16"):
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image


def _in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if profile:
        colours = image if image.mode in ("L", "CMYK") else image.convert("RGB")
        with suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            if converted := ImageCms.profileToProfile(colours, io.BytesIO(profile), srgb, outputMode="RGB"):
                return converted
    return image.convert("RGB")
