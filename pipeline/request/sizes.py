"""Which size a picture gets."""

import math

from ...client.errors import InvalidRequestError
from ..models.architecture import Size
from ..spec.manifest import Limits

# Past this many times its native area, a model draws things twice.
_MAX_UNASKED_AREA = 2.25


def choose_size(
    width: int | None, height: int | None, photo: Size | None, native: Size, limits: Limits, name: str = "init_image"
) -> tuple[Size, list[str]]:
    """The picture's size, and any warning about it. `name` is the photo's input."""
    if width is None and height is None:
        wanted = photo or native
        area = min(limits.max_area, int(_MAX_UNASKED_AREA * native[0] * native[1]))
        size = _shrink(wanted, area, limits.max_side)
        if photo and size != photo:
            return size, [f"{name} was scaled down from {photo[0]}x{photo[1]} to {size[0]}x{size[1]}"]
        return size, []

    for axis, side in (("width", width), ("height", height)):
        if side is not None and not 1 <= side <= limits.max_side:
            raise InvalidRequestError(f"{axis} must be from 1 to {limits.max_side}, not {side}")
    if width is None:
        assert height is not None
        width = max(1, round(height * photo[0] / photo[1])) if photo else native[0]
    if height is None:
        height = max(1, round(width * photo[1] / photo[0])) if photo else native[1]
    if width * height > limits.max_area or max(width, height) > limits.max_side:
        raise InvalidRequestError(
            f"width x height must be at most {limits.max_area:,} pixels ({limits.max_width}x{limits.max_height}) "
            f"with sides up to {limits.max_side}, not {width}x{height}; ask for less, or raise export's --max-size"
        )
    return (width, height), []


def _shrink(size: Size, max_area: int, max_side: int) -> Size:
    scale = min(1, math.sqrt(max_area / (size[0] * size[1])), max_side / max(size))
    # The small addition keeps 95.99999999 from losing a pixel.
    width, height = (max(1, int(side * scale + 1e-9)) for side in size)
    return min(width, max(1, max_area // height)), min(height, max_area)
