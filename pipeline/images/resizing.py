"""Resizes an input image to the output's size, by cropping, padding or stretching."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from ..models.architecture import Size

# Left, top, right and bottom, as in Pillow.
Box = tuple[int, int, int, int]

# Shapes this close are simply scaled. Nobody sees that, and nothing is cut off.
_UNSEEN_STRETCH = 1.05


@dataclass(frozen=True)
class Resizing:
    """Which part of an input image goes where in the output. An init image and its mask share one."""

    size: Size
    # The part that is kept, as shares of the input's width and height, about its centre.
    kept: tuple[float, float]
    # What that part is scaled to. The rest of the output is padding.
    scaled_size: Size

    @classmethod
    def choose(cls, input_size: Size, size: Size, mode: str) -> "Resizing":
        """Works out the resizing for an input of size `input_size`, by the request's `resize_mode`."""
        # Above 1 if the input is the wider of the two.
        ratio = input_size[0] * size[1] / (input_size[1] * size[0])
        if mode == "stretch" or 1 / _UNSEEN_STRETCH <= ratio <= _UNSEEN_STRETCH:
            return cls(size, (1, 1), size)
        if mode == "crop":
            return cls(size, (min(1, 1 / ratio), min(1, ratio)), size)
        return cls(size, (1, 1), (max(1, round(size[0] * min(1, ratio))), max(1, round(size[1] / max(1, ratio)))))

    @property
    def unpadded_box(self) -> Box:
        """Where the input lies in the output."""
        left, top = ((whole - part) // 2 for whole, part in zip(self.size, self.scaled_size, strict=True))
        return left, top, left + self.scaled_size[0], top + self.scaled_size[1]

    def kept_box(self, input_size: Size) -> Box:
        """The part of an input of that size that is kept, in whole pixels."""
        left, top = (int(side * (1 - share) / 2 + 1e-6) for side, share in zip(input_size, self.kept, strict=True))
        return left, top, input_size[0] - left, input_size[1] - top

    def resize_image(self, image: Image.Image, pad_with_black: bool = False) -> np.ndarray:
        """Returns the resized pixels. By default padding repeats the edges, which a model continues more naturally."""
        return self._pad(self._scale(image, Image.Resampling.LANCZOS), pad_with_black)

    def resize_mask(self, mask: Image.Image) -> np.ndarray:
        """Returns the resized mask, true where it was white. Whatever its size, a mask covers the whole init image."""
        width, height = self.scaled_size
        if mask.width * self.kept[0] <= width and mask.height * self.kept[1] <= height:
            return self._pad(self._scale(mask, Image.Resampling.LANCZOS) >= 128)
        # Any pixel that it touches, or a thin stroke on a large photo would vanish.
        return self._pad(self._scale(mask.point(lambda level: 255 * (level >= 128)), Image.Resampling.BOX) > 0)

    def _scale(self, image: Image.Image, method: Image.Resampling) -> np.ndarray:
        left, top = (side * (1 - share) / 2 for side, share in zip(image.size, self.kept, strict=True))
        return np.asarray(image.resize(self.scaled_size, method, (left, top, image.width - left, image.height - top)))

    def _pad(self, pixels: np.ndarray, with_black: bool = False) -> np.ndarray:
        if self.scaled_size == self.size:
            return pixels
        across, down = (whole - part for whole, part in zip(self.size, self.scaled_size, strict=True))
        margins = [(down // 2, down - down // 2), (across // 2, across - across // 2), (0, 0)][: pixels.ndim]
        if with_black:
            return np.pad(pixels, margins, "constant")
        return np.pad(pixels, margins, "edge")
