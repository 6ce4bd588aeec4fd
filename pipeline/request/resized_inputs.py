"""A row's photo, mask and control image, decoded and brought to the picture's size."""

import hashlib
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from ...client.errors import InvalidRequestError
from ...client.fields import Values
from ..images.masks import find_holes, read_mask
from ..images.resizing import DEFAULT_RESIZE_MODE, Resizing
from ..models.architecture import Size
from ..spec.manifest import Manifest
from .sizes import choose_size

_PHOTO_INPUTS = ("init_image", "mask_image", "control_image")
# By input, what shows through transparency. Black is no signal to a ControlNet.
_BACKGROUNDS = {"init_image": "white", "control_image": "black"}


@dataclass(frozen=True)
class ResizedInputs:
    # The picture's.
    size: Size
    # A job's `photo`, `mask` and `control`, where it has them.
    arrays: dict[str, Any]
    warnings: list[str]


def resize_inputs(values: Values, manifest: Manifest) -> ResizedInputs:
    sizing, mode = sizing_input(values), values.get("resize_mode", DEFAULT_RESIZE_MODE)
    if sizing not in values:
        return ResizedInputs(output_size(values, None, manifest)[0], {}, [])
    image, alpha = values[sizing].decode_with_alpha(_BACKGROUNDS[sizing])
    size, warnings = output_size(values, values[sizing].upright_size, manifest)
    arrays = {}
    if "init_image" in values:
        fitting = Resizing.choose(image.size, size, mode)
        arrays["init_image"] = fitting.resize_image(image)
        if mask := _find_mask(values, alpha):
            arrays["mask_image"] = _resize_mask(mask, fitting, "mask_image" if "mask_image" in values else "init_image")
            if "mask_image" not in values:
                warnings.append("init_image is partly transparent and has no mask, so only that part was repainted")
        if "control_image" in values:
            image = values["control_image"].decode(_BACKGROUNDS["control_image"])
    if "control_image" in values:
        arrays["control_image"] = Resizing.choose(image.size, size, mode).resize_image(image, pad_with_black=True)
    warnings += [warning for name in _BACKGROUNDS if name in values for warning in values[name].warnings]
    return ResizedInputs(size, arrays, warnings)


def resize_key(values: Values) -> Hashable:
    """Rows with the same key get the same from `resize_inputs`."""
    files = [hashlib.sha256(values[name].file).digest() if name in values else None for name in _PHOTO_INPUTS]
    return *files, *map(values.get, ("width", "height", "resize_mode", "mask_format"))


def sizing_input(values: Values) -> str:
    """The input that gives the picture its size, if the row has it."""
    return "init_image" if "init_image" in values else "control_image"


def output_size(values: Values, photo_size: Size | None, manifest: Manifest) -> tuple[Size, list[str]]:
    """With any warning about it."""
    native = manifest.architecture.native_width, manifest.architecture.native_height
    asked = values.get("width"), values.get("height")
    return choose_size(*asked, photo_size, native, manifest.limits, sizing_input(values))


def _find_mask(values: Values, photo_alpha: Image.Image | None) -> Image.Image | None:
    if "mask_image" not in values:
        # As in OpenAI's API, a photo with holes is its own mask.
        return find_holes(photo_alpha) if values.get("mask_format") in ("alpha", "openai") else None
    mask = read_mask(values["mask_image"], values.get("mask_format"))
    width, height = values["init_image"].upright_size
    if width != height and values["mask_image"].upright_size == (height, width):
        raise InvalidRequestError(
            f"mask_image is {height}x{width}, and the upright photo is {width}x{height}; "
            "draw the mask on the photo as a viewer shows it"
        )
    return mask


def _resize_mask(mask: Image.Image, fitting: Resizing, name: str) -> np.ndarray:
    fitted = fitting.resize_mask(mask)
    if not fitted.any():
        raise InvalidRequestError(
            f"{name} would repaint nothing of the part that a picture of {fitting.size[0]}x{fitting.size[1]} shows; "
            "give no size, or set resize_mode to pad"
        )
    return fitted
