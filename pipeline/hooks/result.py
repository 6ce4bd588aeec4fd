"""The `result` that `after` is given, and the checks of what the hook leaves in it."""

import copy
import json
from typing import Any

from PIL import Image

from ...client.fields import MAX_IMAGE_PIXELS, MAX_JSON_DEPTH
from ...client.image_encoding import LONGEST_SIDES
from ..images.input_image import split_alpha
from ..request.input_values import is_nested_too_deeply
from .errors import MisuseError, UnknownAttributeError

_MAX_INFO_CHARACTERS = 1_000_000
# The server sets the first two again from the final image, and a hook may add to the third.
_CHANGEABLE_KEYS = ("width", "height", "warnings")


class Result:
    """The image, and the `info` that will go with it."""

    __slots__ = ("image", "info")

    def __init__(self, image: Image.Image, info: dict[str, Any]) -> None:
        self.image = image
        self.info = copy.deepcopy(info)

    def __getattr__(self, name: str) -> Any:
        raise UnknownAttributeError("result", name, self.__slots__)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self.__slots__:
            raise UnknownAttributeError("result", name, self.__slots__)
        object.__setattr__(self, name, value)


def final_image(result: Result, file_format: str) -> Image.Image:
    """Returns the result's image with no metadata, in RGB, or in RGBA if it is transparent and the format can be."""
    image = result.image
    if not isinstance(image, Image.Image):
        raise MisuseError(f"result.image must be a PIL image, not {type(image).__name__}")
    longest = LONGEST_SIDES[file_format]
    if not 0 < image.width * image.height <= MAX_IMAGE_PIXELS or max(image.size) > longest:
        raise MisuseError(
            f"result.image must have from 1 to {MAX_IMAGE_PIXELS:,} pixels, and as {file_format} no side over "
            f"{longest:,}; it is {image.width}x{image.height}"
        )
    colour, alpha = split_alpha(image)
    image = colour.convert("RGB")
    if alpha is not None:
        # On white even where it stays transparent, so that the file hides nothing from the safety checker.
        alpha = alpha.convert("L")
        shown = alpha
        if file_format != "jpeg":
            shown = alpha.point(lambda level: 255 * (level > 0))
        image = Image.composite(image, Image.new("RGB", image.size, "white"), shown)
        if file_format != "jpeg":
            image.putalpha(alpha)
    image.info = {}
    return image


def added_info(result: Result, info: dict[str, Any]) -> dict[str, Any]:
    """Returns the keys that the hook has added to `info`, and `warnings`, as plain JSON values."""
    if not isinstance(result.info, dict):
        raise MisuseError(f"result.info must be a dict, not {type(result.info).__name__}")
    try:
        text = json.dumps(result.info, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise MisuseError(f"result.info must hold only what JSON can: {error}") from None
    left = json.loads(text)
    if len(text) > _MAX_INFO_CHARACTERS or is_nested_too_deeply(left):
        raise MisuseError(
            f"result.info must be at most {_MAX_INFO_CHARACTERS:,} characters of JSON, and {MAX_JSON_DEPTH} levels deep"
        )
    warnings = left.get("warnings", info["warnings"])
    if not isinstance(warnings, list) or not all(isinstance(warning, str) for warning in warnings):
        raise MisuseError('result.info["warnings"] must be a list of strings')
    changed = [key for key in info if key not in _CHANGEABLE_KEYS and left.get(key, info[key]) != info[key]]
    if changed:
        warnings = [*warnings, f"the after hook can't change {', '.join(changed)} in info; use a key of its own"]
    return {key: value for key, value in left.items() if key not in info} | {"warnings": warnings}
