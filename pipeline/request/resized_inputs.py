"""Decodes a row's input images, and resizes them for the size that is generated."""

import hashlib
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image

from ...client.errors import InvalidRequestError
from ...client.fields import REFERENCE_IMAGES, Values
from ..images.input_image import BACKGROUNDS
from ..images.masks import own_mask, read_mask
from ..images.resizing import Resizing
from ..images.restoring import Restoring, region_around, size_of
from ..models.architecture import Size
from ..spec.manifest import Manifest
from .references import resize_references
from .sizes import edits_region, is_restored, output_size, resize_mode_of

_IMAGE_INPUTS = ("init_image", "mask_image", "control_image", *REFERENCE_IMAGES)
_SIZING_INPUTS = ("width", "height", "resize_mode", "mask_format", "restore_size", "output_format", "strength")


@dataclass(frozen=True)
class ResizedInputs:
    """A row's input images, ready for its job."""

    # The size that is generated.
    size: Size
    # The input images that the row has, by name, as a Job holds them.
    arrays: dict[str, Any]
    warnings: list[str]
    # Set if the output is to have the photo's size instead.
    restoring: Restoring | None = None


def resize_inputs(values: Values, manifest: Manifest) -> ResizedInputs:
    """Decodes a row's input images, chooses the size to generate, and resizes them to it."""
    if "init_image" in values:
        resized = _resize_edit(values, manifest)
        if references := resize_references(with_own_mask(values, resized), resized.size, manifest):
            resized.arrays["reference_images"] = references
    elif "control_image" in values:
        # Before the size is chosen, since only decoding shows for certain which way up an image is.
        control = _decode_control_image(values)
        size, warnings = output_size(values, values["control_image"].upright_size, manifest)
        resized = ResizedInputs(size, {"control_image": _resize_control_image(control, size, values)}, warnings)
    else:
        resized = ResizedInputs(output_size(values, None, manifest)[0], {}, [])
    of_files = [warning for name in BACKGROUNDS if name in values for warning in values[name].warnings]
    return replace(resized, warnings=resized.warnings + of_files)


def with_own_mask(values: Values, images: ResizedInputs) -> Values:
    """Returns the row with a `mask_image` if its init image has turned out to be its own mask."""
    if "mask_image" in images.arrays:
        return {"mask_image": values["init_image"], **values}
    return values


def resize_key(values: Values) -> Hashable:
    """Returns a key that is equal for two rows if `resize_inputs` gives them the same result."""
    files = [hashlib.sha256(values[name].file).digest() if name in values else None for name in _IMAGE_INPUTS]
    return *files, *map(values.get, _SIZING_INPUTS)


def _resize_edit(values: Values, manifest: Manifest) -> ResizedInputs:
    photo, has_mask = values["init_image"], "mask_image" in values
    is_whole = edits_region(values, has_mask, photo.upright_size, manifest)
    image, alpha = photo.decode_with_alpha(BACKGROUNDS["init_image"], is_whole)
    mask = None
    if not has_mask:
        mask = own_mask(alpha, values.get("mask_format"))
    restores = is_restored(values, has_mask or mask is not None, photo.upright_size, manifest)
    if has_mask:
        mask = _read_mask_image(values, is_whole=restores)

    if mask is not None and edits_region(values, True, photo.upright_size, manifest):
        resized = _resize_region(image, mask, values, manifest)
    else:
        resized = _resize_whole(image, mask, values, manifest, restores)
    if mask is not None and not has_mask:
        resized.warnings.append("init_image is partly transparent and has no mask, so only that part was repainted")
    return resized


def _resize_whole(
    image: Image.Image, mask: Image.Image | None, values: Values, manifest: Manifest, restores: bool
) -> ResizedInputs:
    photo_size = values["init_image"].upright_size
    size, warnings = output_size(values, photo_size, manifest)
    resizing = Resizing.choose(image.size, size, resize_mode_of(values))
    arrays = {"init_image": resizing.resize_image(image)}
    if mask is not None:
        arrays["mask_image"] = _resize_mask(mask, resizing, values)
    if "control_image" in values:
        arrays["control_image"] = _resize_control_image(_decode_control_image(values), size, values)
    if not restores:
        return ResizedInputs(size, arrays, warnings)

    region, mask_bits = resizing.kept_box(photo_size), None
    if mask is not None:
        mask_bits = _cover(mask, photo_size, values).crop(region).tobytes()
    restoring, warnings = Restoring(photo_size, region, resizing.unpadded_box, mask_bits), []
    if restoring.is_partial:
        warnings.append("resize_mode is crop, so only the middle of the photo was edited")
    return ResizedInputs(size, arrays, warnings, restoring)


def _resize_region(image: Image.Image, mask: Image.Image, values: Values, manifest: Manifest) -> ResizedInputs:
    """Takes only the region around the mask, which the model can then draw in more detail than the whole photo."""
    architecture = manifest.architecture
    mask = _cover(mask, image.size, values)
    bounds = mask.getbbox()
    assert bounds
    region = region_around(bounds, image.size, (architecture.native_width, architecture.native_height))
    size, _ = output_size(values, size_of(region), manifest)
    resizing, mask = Resizing.choose(size_of(region), size, "stretch"), mask.crop(region)
    arrays = {
        "init_image": resizing.resize_image(image.crop(region)),
        "mask_image": _resize_mask(mask.convert("L"), resizing, values),
    }
    if "control_image" in values:
        # It lies on the whole photo, so it is cut in the same way.
        control = Image.fromarray(_resize_control_image(_decode_control_image(values), image.size, values))
        arrays["control_image"] = resizing.resize_image(control.crop(region))
    return ResizedInputs(size, arrays, [], Restoring(image.size, region, resizing.unpadded_box, mask.tobytes()))


def _decode_control_image(values: Values) -> Image.Image:
    return values["control_image"].decode(BACKGROUNDS["control_image"])


def _resize_control_image(image: Image.Image, size: Size, values: Values) -> np.ndarray:
    return Resizing.choose(image.size, size, resize_mode_of(values)).resize_image(image, pad_with_black=True)


def _read_mask_image(values: Values, is_whole: bool) -> Image.Image:
    mask = read_mask(values["mask_image"], values.get("mask_format"), is_whole)
    width, height = values["init_image"].upright_size
    if width != height and values["mask_image"].upright_size == (height, width):
        raise InvalidRequestError(
            f"mask_image is {height}x{width}, and the upright photo is {width}x{height}; "
            "draw the mask on the photo as a viewer shows it"
        )
    return mask


def _cover(mask: Image.Image, photo_size: Size, values: Values) -> Image.Image:
    """Returns the mask at the photo's size, in one bit a pixel."""
    return Image.fromarray(_resize_mask(mask, Resizing.choose(mask.size, photo_size, "stretch"), values))


def _resize_mask(mask: Image.Image, resizing: Resizing, values: Values) -> np.ndarray:
    resized = resizing.resize_mask(mask)
    if not resized.any():
        name = "mask_image" if "mask_image" in values else "init_image"
        raise InvalidRequestError(
            f"{name} would repaint nothing of the part that a picture of {resizing.size[0]}x{resizing.size[1]} shows; "
            "give no size, or set resize_mode to pad"
        )
    return resized
