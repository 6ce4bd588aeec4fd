"""Chooses the size to generate, and whether the output then gets its photo's size back."""

import math

from ...client.errors import InvalidRequestError
from ...client.fields import MAX_IMAGE_PIXELS, Values
from ...client.image_encoding import LONGEST_SIDES
from ..models.architecture import Size
from ..spec.manifest import Limits, Manifest

# Past this many times its native area, a model repeats its subjects.
_MAX_UNASKED_AREA = 2.25


def sizing_input(values: Values) -> str:
    """Returns the name of the input image that sets the output's default size, if the row has it."""
    return "init_image" if "init_image" in values else "control_image"


def output_size(values: Values, input_size: Size | None, manifest: Manifest) -> tuple[Size, list[str]]:
    """Returns the size to generate, and any warning about it."""
    native = manifest.architecture.native_width, manifest.architecture.native_height
    asked = values.get("width"), values.get("height")
    return choose_size(*asked, input_size, native, manifest.limits, sizing_input(values))


def resize_mode_of(values: Values) -> str:
    # To come back whole, all of the photo must be drawn. The padding is cut off again.
    if values.get("restore_size") and "init_image" in values:
        return values.get("resize_mode", "pad")
    return values.get("resize_mode", "crop")


def edits_region(values: Values, has_mask: bool, photo_size: Size, manifest: Manifest) -> bool:
    """Whether only the region around the mask is drawn, since the whole photo would have to be scaled down."""
    if not has_mask or values.keys() & {"width", "height"}:
        return False
    return output_size(values, photo_size, manifest)[0] != photo_size


def is_restored(values: Values, has_mask: bool, photo_size: Size, manifest: Manifest) -> bool:
    """Whether what is generated goes back to the init image's size. It is an error if that size is too large."""
    if values.get("restore_size"):
        if output_size(values, photo_size, manifest)[0] == photo_size:
            return False
        other_way = "leave restore_size out"
    elif edits_region(values, has_mask, photo_size, manifest):
        other_way = "ask for a width or a height"
    else:
        return False
    (width, height), file_format = photo_size, values.get("output_format", "png")
    if width * height > MAX_IMAGE_PIXELS:
        raise InvalidRequestError(
            f"init_image must have at most {MAX_IMAGE_PIXELS // 10**6} megapixels to come back at its own size, "
            f"and this one is {width}x{height}; scale it down, or for a smaller picture {other_way}"
        )
    if max(photo_size) > LONGEST_SIDES[file_format]:
        raise InvalidRequestError(
            f"output_format {file_format} has sides of at most {LONGEST_SIDES[file_format]:,} pixels, "
            f"and the photo is {width}x{height}; ask for png"
        )
    return True


def choose_size(
    width: int | None,
    height: int | None,
    input_size: Size | None,
    native: Size,
    limits: Limits,
    name: str = "init_image",
) -> tuple[Size, list[str]]:
    """Returns the output's size, and any warning about it. `input_size` is that of the input image `name`, if any."""
    if width is None and height is None:
        wanted = input_size or native
        area = min(limits.max_area, int(_MAX_UNASKED_AREA * native[0] * native[1]))
        size = shrink(wanted, area, limits.max_side)
        if input_size and size != input_size:
            return size, [f"{name} was scaled down from {input_size[0]}x{input_size[1]} to {size[0]}x{size[1]}"]
        return size, []

    for axis, side in (("width", width), ("height", height)):
        if side is not None and not 1 <= side <= limits.max_side:
            raise InvalidRequestError(f"{axis} must be from 1 to {limits.max_side}, not {side}")
    if width is None:
        assert height is not None
        width = max(1, round(height * input_size[0] / input_size[1])) if input_size else native[0]
    if height is None:
        height = max(1, round(width * input_size[1] / input_size[0])) if input_size else native[1]
    if width * height > limits.max_area or max(width, height) > limits.max_side:
        raise InvalidRequestError(
            f"width x height must be at most {limits.max_area:,} pixels ({limits.max_width}x{limits.max_height}) "
            f"with sides up to {limits.max_side}, not {width}x{height}; ask for less, or raise export's --max-size"
        )
    return (width, height), []


def shrink(size: Size, max_area: int, max_side: int) -> Size:
    """Scales a size down, keeping its shape, until it is within both limits."""
    scale = min(1, math.sqrt(max_area / (size[0] * size[1])), max_side / max(size))
    # The small addition keeps 95.99999999 from losing a pixel.
    width, height = (max(1, int(side * scale + 1e-9)) for side in size)
    return min(width, max(1, max_area // height)), min(height, max_area)
