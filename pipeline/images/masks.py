"""Reads which pixels a mask says to repaint. Some programs paint them white; others, as OpenAI's API, erase them."""

from PIL import Image, ImageChops, ImageOps

from ...client.errors import InvalidRequestError
from .input_image import InputImage

# What compression and soft brushes may add to a level.
_NOISE = 32
# An opaque mask with more of its pixels in colour than this is a photo that has lost its holes.
_MOST_COLOURED_SHARE = 0.25
# At least this share of a painted layer is white or black. With more greys, it is a photo with holes.
_LEAST_PURE_SHARE = 0.9


def read_mask(mask: InputImage, mask_format: str | None, is_whole: bool = False) -> Image.Image:
    """Returns the mask in grey, with white where the init image is repainted."""
    on_black, alpha = mask.decode_with_alpha("black", is_whole)
    holes = _find_holes(alpha)
    if holes and (mask_format in ("alpha", "openai") or (not mask_format and not _is_white_paint(on_black, holes))):
        return holes
    if mask_format == "alpha":
        raise InvalidRequestError("mask_image has no transparency, so it would repaint nothing; drop mask_format")
    if mask_format == "openai" and _coloured_share(on_black) > _MOST_COLOURED_SHARE:
        raise InvalidRequestError(
            "mask_image has no transparency, and is not black and white; save it as a PNG with holes"
        )
    white = on_black.convert("L")
    if not _has_white(white):
        raise InvalidRequestError("mask_image has no white, so it would repaint nothing; paint what should change")
    return white


def own_mask(alpha: Image.Image | None, mask_format: str | None) -> Image.Image | None:
    """As in OpenAI's API, an init image with holes is its own mask. Returns that, given its alpha channel."""
    if mask_format in ("alpha", "openai"):
        return _find_holes(alpha)
    return None


def _find_holes(alpha: Image.Image | None) -> Image.Image | None:
    """Returns a mask that is white where the alpha channel is transparent, or None if it is nowhere."""
    if alpha is None:
        return None
    holes = ImageOps.invert(alpha.convert("L"))
    return holes if _has_white(holes) else None


def _has_white(image: Image.Image) -> bool:
    return any(image.histogram()[128:])


def _is_white_paint(on_black: Image.Image, holes: Image.Image) -> bool:
    """Whether it is white strokes on a transparent layer, perhaps with black ones that take some of them back."""
    painted, grey = holes.point(lambda level: 255 * (level < 128)), on_black.convert("L")
    # Laid on black, white is as bright as it is opaque. Some programs make a soft edge grey as well.
    least_white = holes.point(lambda level: max(0, (255 - level) ** 2 // 255 - _NOISE))
    white = ImageChops.subtract(least_white, grey).histogram(painted)[0]
    black = sum(grey.histogram(painted)[:_NOISE])
    return white > 0 and white + black > _LEAST_PURE_SHARE * painted.histogram()[255] and not _coloured_share(on_black)


def _coloured_share(image: Image.Image) -> float:
    red, green, blue = image.split()
    spread = ImageChops.lighter(ImageChops.difference(red, green), ImageChops.difference(green, blue))
    return sum(spread.histogram()[_NOISE:]) / (image.width * image.height)
