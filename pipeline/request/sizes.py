"""Chooses the output image's size."""

import math

from ...client.errors import InvalidRequestError
from ..models.architecture import Size
from ..spec.manifest import Limits

# Past this many times its native area, a model repeats its subjects.
_MAX_UNASKED_AREA = 2.25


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
        size = _shrink(wanted, area, limits.max_side)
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


def _shrink(size: Size, max_area: int, max_side: int) -> Size:
    """Scales a size down, keeping its shape, until it is within both limits."""
    scale = min(1, math.sqrt(max_area / (size[0] * size[1])), max_side / max(size))
    # The small addition keeps 95.99999999 from losing a pixel.
    width, height = (max(1, int(side * scale + 1e-9)) for side in size)
    return min(width, max(1, max_area // height)), min(height, max_area)
