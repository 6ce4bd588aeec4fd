"""Decodes a row's init, mask and control images, and resizes them to the output's size."""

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

_IMAGE_INPUTS = ("init_image", "mask_image", "control_image")
# By input, what shows through transparency. Black is no signal to a ControlNet.
_BACKGROUNDS = {"init_image": "white", "control_image": "black"}


@dataclass(frozen=True)
class ResizedInputs:
    """A row's input images, ready for its job."""

    # The output's size.
    size: Size
    # The input images that the row has, by name, as a Job holds them.
    arrays: dict[str, Any]
    warnings: list[str]


def resize_inputs(values: Values, manifest: Manifest) -> ResizedInputs:
    """Decodes a row's input images, chooses the output's size, and resizes them to it."""
    sizing = sizing_input(values)
    if sizing not in values:
        size, _ = output_size(values, None, manifest)
        return ResizedInputs(size, {}, [])
    # Before the size is chosen, since only decoding shows for certain which way up an image is.
    image, alpha = values[sizing].decode_with_alpha(_BACKGROUNDS[sizing])
    size, warnings = output_size(values, values[sizing].upright_size, manifest)
    mode = values.get("resize_mode", DEFAULT_RESIZE_MODE)
    arrays = {}
    if "init_image" in values:
        resizing = Resizing.choose(image.size, size, mode)
        arrays["init_image"] = resizing.resize_image(image)
        if "mask_image" in values:
            arrays["mask_image"] = _resize_mask(_read_mask_image(values), resizing, "mask_image")
        # As in OpenAI's API, an init image with holes is its own mask.
        elif values.get("mask_format") in ("alpha", "openai") and (holes := find_holes(alpha)):
            arrays["mask_image"] = _resize_mask(holes, resizing, "init_image")
            warnings.append("init_image is partly transparent and has no mask, so only that part was repainted")
    if "control_image" in values:
        if sizing != "control_image":
            image = values["control_image"].decode(_BACKGROUNDS["control_image"])
        arrays["control_image"] = Resizing.choose(image.size, size, mode).resize_image(image, pad_with_black=True)
    warnings += [warning for name in _BACKGROUNDS if name in values for warning in values[name].warnings]
    return ResizedInputs(size, arrays, warnings)


def resize_key(values: Values) -> Hashable:
    """Returns a key that is equal for two rows if `resize_inputs` gives them the same result."""
    files = [hashlib.sha256(values[name].file).digest() if name in values else None for name in _IMAGE_INPUTS]
    return *files, *map(values.get, ("width", "height", "resize_mode", "mask_format"))


def sizing_input(values: Values) -> str:
    """Returns the name of the input image that sets the output's default size, if the row has it."""
    return "init_image" if "init_image" in values else "control_image"


def output_size(values: Values, input_size: Size | None, manifest: Manifest) -> tuple[Size, list[str]]:
    """Returns the output's size, and any warning about it."""
    native = manifest.architecture.native_width, manifest.architecture.native_height
    asked = values.get("width"), values.get("height")
    return choose_size(*asked, input_size, native, manifest.limits, sizing_input(values))


def _read_mask_image(values: Values) -> Image.Image:
    mask = read_mask(values["mask_image"], values.get("mask_format"))
    width, height = values["init_image"].upright_size
    if width != height and values["mask_image"].upright_size == (height, width):
        raise InvalidRequestError(
            f"mask_image is {height}x{width}, and the upright photo is {width}x{height}; "
            "draw the mask on the photo as a viewer shows it"
        )
    return mask


def _resize_mask(mask: Image.Image, resizing: Resizing, name: str) -> np.ndarray:
    resized = resizing.resize_mask(mask)
    if not resized.any():
        raise InvalidRequestError(
            f"{name} would repaint nothing of the part that a picture of {resizing.size[0]}x{resizing.size[1]} shows; "
            "give no size, or set resize_mode to pad"
        )
    return resized
