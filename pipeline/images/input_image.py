"""Decodes an input image as a viewer would show it: upright, in sRGB, and only its first frame."""

import base64
import binascii
import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, ImageCms, PngImagePlugin, UnidentifiedImageError

from ...client.errors import InvalidRequestError
from ...client.fields import FIELDS, MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS, MAX_PHONE_IMAGE_PIXELS, REFERENCE_IMAGES
from .decoders import decode_pixels, most_pixels

# By input, what shows through transparency. Black is no signal to a ControlNet.
BACKGROUNDS = {"init_image": "white", "control_image": "black", **dict.fromkeys(REFERENCE_IMAGES, "white")}
# Editors keep their whole history in a PNG's text, and a printer's colour profile can have several MB.
_MAX_PNG_METADATA_BYTES = 64 * 2**20

Image.init()
Image.MAX_IMAGE_PIXELS = MAX_PHONE_IMAGE_PIXELS
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY = _MAX_PNG_METADATA_BYTES
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)

# Not all that Pillow knows: for EPS, say, it runs Ghostscript.
_FORMATS = tuple(name for name in ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "GIF", "TIFF", "BMP") if name in Image.OPEN)
_DATA_URL = re.compile(rb"\s{0,16}data:[^,]{0,200},", re.IGNORECASE)
_BASE64 = re.compile(rb"[A-Za-z0-9+/_=\s-]+")
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SWAPS_SIDES = [_TRANSPOSES[orientation] for orientation in range(5, 9)]


class InputImage:
    """An init, mask or control image's file. Making one checks only its header, which is quick.

    `name` is the input that it came in, for errors.
    """

    def __init__(self, name: str, payload: bytes, is_sent: bool = True) -> None:
        """A file that was not sent, but made here, is never in base64, and may have any number of bytes."""
        self._name = name
        self.warnings: list[str] = []
        self.file = payload
        if is_sent:
            self.file = self._decode_base64(payload)
        with self._open() as image:
            self.may_have_alpha = image.has_transparency_data
            self.pixel_count = image.width * image.height
            # Asked for its EXIF, a PNG would be decoded whole.
            swaps_sides = image.format in ("JPEG", "MPO", "WEBP", "AVIF") and _exif_transpose(image) in _SWAPS_SIDES
            # Decoding corrects this, for a file whose header doesn't say that it is rotated.
            self.upright_size = image.size[::-1] if swaps_sides else image.size
            limit = most_pixels(image)
        if self.pixel_count > limit:
            raise self._too_large(f"this one is {image.width}x{image.height}")

    @classmethod
    def from_pixels(cls, name: str, image: Image.Image) -> "InputImage":
        """Takes an image that a hook made. It is stored uncompressed, which is quick, and loses nothing."""
        if not 0 < image.width * image.height <= MAX_IMAGE_PIXELS:
            raise InvalidRequestError(
                f"{name} must have from 1 to {MAX_IMAGE_PIXELS:,} pixels; this one is {image.width}x{image.height}"
            )
        if (transpose := _exif_transpose(image)) is not None:
            image = image.transpose(transpose)
        profile = image.info.get("icc_profile")
        image, alpha = split_alpha(image)
        if alpha is not None:
            image = Image.merge(f"{image.mode}A", [*image.split(), alpha.convert("L")])
        file = io.BytesIO()
        # A copy, since an image that was opened from a TIFF would pass on its tags.
        image.copy().save(file, "TIFF", compression="raw", icc_profile=profile)
        return cls(name, file.getvalue(), is_sent=False)

    def decode(self, background: str, is_whole: bool = False) -> Image.Image:
        """Returns it in RGB, with any transparency laid on `background`.

        A phone's photo of over 50 megapixels comes out reduced, or with `is_whole`, one of over 100.
        """
        return self.decode_with_alpha(background, is_whole)[0]

    def decode_with_alpha(self, background: str, is_whole: bool = False) -> tuple[Image.Image, Image.Image | None]:
        """As `decode`, and also returns the alpha channel, if there is one."""
        with self._open() as image:
            stored_size = image.size
            _match_transparent_colour_to_pixels(image)
            image = decode_pixels(image, self.file, is_whole)
            transpose = _exif_transpose(image)
            if image.format == "TIFF":  # Pillow rotates those itself.
                self.upright_size = image.size
            elif transpose in _SWAPS_SIDES:
                self.upright_size = stored_size[::-1]
            else:
                self.upright_size = stored_size
            colour, alpha = split_alpha(image)
            flat = self._to_srgb(colour, image.info.get("icc_profile"))
            if alpha is not None:
                flat = Image.composite(flat, Image.new("RGB", flat.size, background), alpha)
            if transpose is None:
                return flat, alpha
            if alpha is not None:
                alpha = alpha.transpose(transpose)
            return flat.transpose(transpose), alpha

    def _decode_base64(self, payload: bytes) -> bytes:
        """Returns the file, whether it was sent raw, in base64 or as a data URL."""
        if len(payload) > 2 * MAX_IMAGE_BYTES:
            raise self._too_large("this file is larger")
        prefix = _DATA_URL.match(payload)
        # Every format read here has a byte outside base64's alphabet near its start.
        if prefix or _BASE64.fullmatch(payload[:256]):
            if prefix:
                payload = payload[prefix.end() :]
            digits = payload.translate(_URL_SAFE, b"= \t\r\n")
            try:
                payload = base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
            except binascii.Error:
                raise self._not_an_image() from None
        if len(payload) > MAX_IMAGE_BYTES:
            raise self._too_large(f"this file has {len(payload):,} bytes")
        return payload

    @contextmanager
    def _open(self) -> Iterator[Image.Image]:
        """Opens the file, and turns any failure inside the block into an error for the caller."""
        try:
            yield Image.open(io.BytesIO(self.file), formats=_FORMATS)
        except Image.DecompressionBombError:
            raise self._too_large("this one has more pixels") from None
        except UnidentifiedImageError:
            raise self._not_an_image() from None
        except MemoryError:
            raise
        except Exception as error:  # Pillow's codecs raise nearly every kind of error on a damaged file.
            if "MAX_TEXT" in str(error):
                most = _MAX_PNG_METADATA_BYTES >> 20
                raise InvalidRequestError(f"{self._name} may hold at most {most} MB of text, uncompressed") from None
            raise InvalidRequestError(f"{self._name} is truncated or damaged; send the whole file") from error

    def _to_srgb(self, image: Image.Image, profile: bytes | None) -> Image.Image:
        if profile:
            try:
                source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
                if image.mode == "L" and source.profile.xcolor_space == "RGB ":
                    image = image.convert("RGB")
                converted = ImageCms.profileToProfile(image, source, ImageCms.createProfile("sRGB"), outputMode="RGB")
                assert converted is not None
                return converted
            except (ImageCms.PyCMSError, OSError):
                self.warnings.append(f"{self._name} has an unusable colour profile, and was read as sRGB")
        return image if image.mode == "RGB" else image.convert("RGB")

    def _too_large(self, fact: str) -> InvalidRequestError:
        return InvalidRequestError(f"{self._name} must be {FIELDS[self._name].allowed}; {fact}")

    def _not_an_image(self) -> InvalidRequestError:
        return InvalidRequestError(
            f"{self._name} is not an image; send a whole {', '.join(_FORMATS[:-1])} or {_FORMATS[-1]} file, "
            "raw, in base64 or as a data URL (paths and links are not fetched)"
        )


def _exif_transpose(image: Image.Image) -> Image.Transpose | None:
    """Returns the rotation or flip that makes an image upright, if it needs one."""
    # Not `ImageOps.exif_transpose`: that also rewrites the EXIF block, and fails on some cameras' odd tags.
    try:
        return _TRANSPOSES.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:
        return None


def _match_transparent_colour_to_pixels(image: Image.Image) -> None:
    """Pillow brings a PNG's pixels to 8 bits, but leaves its one transparent colour at the file's depth."""
    colour = image.info.get("transparency")
    if image.format != "PNG" or colour is None:
        return
    stored_as = image.tile[0].args  # type: ignore[attr-defined]
    if stored_as == "RGB;16B":
        image.info["transparency"] = tuple(channel >> 8 for channel in colour)
    elif stored_as in ("L;2", "L;4"):
        image.info["transparency"] = colour * {"L;2": 85, "L;4": 17}[stored_as]


def split_alpha(image: Image.Image) -> tuple[Image.Image, Image.Image | None]:
    """Returns the colours in 8-bit L, RGB or CMYK, which a colour profile applies to, and any alpha channel."""
    if image.mode.startswith("I") or image.mode == "F":
        return _reduce_deep_grey(image)
    mode = "RGB"
    if image.mode == "CMYK":
        mode = "CMYK"
    elif image.mode in ("1", "L", "LA"):
        mode = "L"
    if image.has_transparency_data:
        image = image.convert("RGBA")
        return image.convert(mode), image.getchannel("A")
    if image.mode != mode:
        image = image.convert(mode)
    return image, None


def _reduce_deep_grey(image: Image.Image) -> tuple[Image.Image, Image.Image | None]:
    """As `split_alpha`, for grey of 16 or 32 bits."""
    # Pillow's own conversion clips at 255, which turns a 16-bit photo white.
    levels = np.asarray(image)
    white = 65535.0
    if not image.mode.startswith("I;16"):  # 32-bit pixels don't say what white is: take the usual scale that fits.
        brightest = float(np.nanmax(levels))
        white = next((scale for scale in (1.0, 255.0, white) if brightest <= scale), brightest)
    grey = np.rint(np.nan_to_num(levels.astype(np.float32), copy=False) * np.float32(255 / white))
    transparent = image.info.get("transparency")
    alpha = None if transparent is None else Image.fromarray(levels != transparent)
    return Image.fromarray(grey.clip(0, 255).astype(np.uint8)), alpha
