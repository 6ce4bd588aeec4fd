"""Chooses and resizes the photos that a model such as FLUX.2 looks at while it draws. The init image is the first."""

import math

import numpy as np

from ...client.fields import REFERENCE_IMAGES, Values
from ..images.input_image import BACKGROUNDS
from ..images.resizing import Resizing
from ..models.architecture import Size
from ..spec.capacity import max_reference_area
from ..spec.manifest import Manifest
from .sizes import shrink


def reference_sizes(values: Values, size: Size, manifest: Manifest) -> dict[str, Size]:
    """Returns the size of each of the row's reference photos, by its input. `size` is the one that is generated."""
    if not manifest.architecture.max_references or "init_image" not in values:
        return {}
    area, side = max_reference_area(manifest.limits), manifest.limits.max_side
    names = [name for name in ("init_image", *REFERENCE_IMAGES) if name in values]
    sizes = {name: shrink(values[name].upright_size, area, side) for name in names}
    if _lies_on_init_image(values, manifest):
        sizes["init_image"] = size
    return sizes


def reference_area(values: Values, size: Size, manifest: Manifest) -> int:
    """Returns the padded pixels of all the row's reference photos."""
    sizes = reference_sizes(values, size, manifest).values()
    return sum(math.prod(manifest.architecture.padded(each)) for each in sizes)


def resize_references(values: Values, size: Size, manifest: Manifest) -> list[np.ndarray | None]:
    """Returns a job's `reference_images`."""
    photos = {name: values[name].decode(BACKGROUNDS[name]) for name in REFERENCE_IMAGES if name in values}
    references: list[np.ndarray | None] = []
    # After the decoding, since only that shows for certain which way up a photo is.
    for name, own_size in reference_sizes(values, size, manifest).items():
        if name == "init_image" and _lies_on_init_image(values, manifest):
            references.append(None)
            continue
        photo = photos.get(name) or values[name].decode(BACKGROUNDS[name])
        references.append(Resizing.choose(photo.size, own_size, "stretch").resize_image(photo))
    return references


def _lies_on_init_image(values: Values, manifest: Manifest) -> bool:
    """Whether the output must line up with the init image. If not, the model sees that whole, at its own size."""
    if not values.keys() & {"width", "height"} or values.keys() & {"mask_image", "resize_mode"}:
        return True
    return bool(values.get("restore_size")) or values.get("strength", manifest.defaults.strength) < 1
