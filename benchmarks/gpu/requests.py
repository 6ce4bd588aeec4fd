"""The pictures that are timed and checked."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

# From the report of a TorchServe that fell behind on an L4.
PHOTO_SIZES = ((564, 705), (465, 710), (848, 484), (565, 848), (563, 788))
GUIDANCE_SCALE, STRENGTH = 7.5, 0.8


@dataclass(frozen=True)
class Request:
    size: tuple[int, int]
    steps: int
    seed: int = 1
    prompt: str = "a red circle on a blue background"
    # For image-to-image, at `size`.
    photo: Image.Image | None = None


def from_photo(size: tuple[int, int], steps: int, seed: int) -> Request:
    spots = np.random.default_rng(seed).integers(0, 256, (5, 5, 3), dtype=np.uint8)
    return Request(size, steps, seed, photo=Image.fromarray(spots).resize(size, Image.Resampling.BICUBIC))
