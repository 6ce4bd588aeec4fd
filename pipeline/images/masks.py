"""What a mask says to repaint. Some programs paint that white, and others, as OpenAI's API does, erase it."""

from PIL import Image, ImageChops, ImageOps

from ...client.errors import InvalidRequestError
from .photos import Photo

# What compression and soft brushes may add to a level.
_NOISE = 32
# Of an opaque mask's pixels. With more of them in colour, it is a photo that has lost its holes.
_MOST_COLOURED_SHARE = 0.25


def read_mask(mask: Photo, mask_format: str | None) -> Image.Image:
    """In grey, and white where the photo is repainted."""
    on_black, alpha = mask.decode_with_alpha("black")
    holes = find_holes(alpha)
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


def find_holes(alpha: Image.Image | None) -> Image.Image | None:
    """White where it is transparent, if it is anywhere."""
    holes = alpha and ImageOps.invert(alpha.convert("L"))
    return holes if holes and _has_white(holes) else None


def _has_white(image: Image.Image) -> bool:
    return any(image.histogram()[128:])


def _is_white_paint(on_black: Image.Image, holes: Image.Image) -> bool:
    """White strokes on a transparent layer. Laid on black, those are as bright as they are opaque."""
    painted = holes.point(lambda level: 255 * (level < 128))
    darkest, _ = _darkest_and_brightest(on_black)
    # Some programs store a soft edge as both grey and half transparent.
    least = holes.point(lambda level: max(0, (255 - level) ** 2 // 255 - _NOISE))
    return _has_white(painted) and not any(ImageChops.subtract(least, darkest).histogram(painted)[1:])


def _coloured_share(image: Image.Image) -> float:
    spread = ImageChops.difference(*_darkest_and_brightest(image))
    return sum(spread.histogram()[_NOISE:]) / (image.width * image.height)


def _darkest_and_brightest(image: Image.Image) -> tuple[Image.Image, Image.Image]:
    """Of each pixel's three channels."""
    red, green, blue = image.split()
    darker, lighter = ImageChops.darker, ImageChops.lighter
    return darker(darker(red, green), blue), lighter(lighter(red, green), blue)
