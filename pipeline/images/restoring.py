"""Gives an edit its photo's own size again: which part of the photo is drawn, and how that goes back into it."""

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image

from ..models.architecture import Size
from ..request.params import GenerationParams
from .input_image import BACKGROUNDS, InputImage
from .resizing import Box

# The model sees this much of the photo on each side of a mask, as a share of the mask's longer side.
_CONTEXT = 0.25


@dataclass(frozen=True)
class Restoring:
    """Where a generated image belongs in its photo."""

    photo_size: Size
    # The part of the photo that was drawn, and the part of the generated image that shows it. The rest is padding.
    region: Box
    drawn: Box
    # Which of the region's pixels are repainted, one bit each. With None, all are.
    mask_bits: bytes | None = None

    @property
    def is_partial(self) -> bool:
        return size_of(self.region) != self.photo_size

    def crop_region(self, image: Image.Image) -> Image.Image:
        """Cuts the region out of the final image, which a hook may have scaled."""
        scales = [side / photo_side for side, photo_side in zip(image.size, self.photo_size, strict=True)] * 2
        left, top, right, bottom = (edge * scale for edge, scale in zip(self.region, scales, strict=True))
        return image.crop((int(left), int(top), math.ceil(right), math.ceil(bottom)))

    def apply(self, pixels: np.ndarray, photo: InputImage, params: GenerationParams) -> Image.Image:
        """Returns the photo with the generated `pixels` in their place."""
        if params.returns_init_image:
            return _decode(photo)
        size = size_of(self.region)
        # Cropped first, or the padding would bleed into the edges.
        edit = Image.fromarray(pixels).crop(self.drawn).resize(size, Image.Resampling.LANCZOS)
        if self.mask_bits is None and not self.is_partial:
            return edit
        mask = None
        if self.mask_bits is not None:
            mask = Image.frombytes("1", size, self.mask_bits)
        image = _decode(photo)
        image.paste(edit, self.region, mask)
        return image


def region_around(mask_box: Box, photo_size: Size, native_size: Size) -> Box:
    """Returns the part of the photo to draw for a mask with these bounds: the mask, and some context all round.

    It is at least the model's native size, so a tiny mask is drawn pixel for pixel, and at most twice as long as it is
    wide. Both give way to the photo's own sides.
    """
    mask_size = size_of(mask_box)
    wanted = [side + 2 * round(_CONTEXT * max(mask_size)) for side in mask_size]
    starts, ends = [], []
    for axis in (0, 1):
        side = min(photo_size[axis], max(wanted[axis], max(wanted) // 2, native_size[axis]))
        centred = mask_box[axis] - (side - mask_size[axis]) // 2
        starts.append(min(max(0, centred), photo_size[axis] - side))
        ends.append(starts[axis] + side)
    return starts[0], starts[1], ends[0], ends[1]


def size_of(box: Box) -> Size:
    return box[2] - box[0], box[3] - box[1]


def _decode(photo: InputImage) -> Image.Image:
    image = photo.decode(BACKGROUNDS["init_image"], is_whole=True)
    # Without the file's metadata, which says where the photo was taken, and may say to rotate it again.
    if image.format:
        image = image.copy()
    image.info = {}
    return image
