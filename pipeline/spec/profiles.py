"""The ranges of shapes that a GPU's graphs are built for."""

from dataclasses import dataclass
from typing import NamedTuple


class Shape(NamedTuple):
    """All that varies between calls to a graph. Each graph ignores the axes that it lacks."""

    rows: int
    latent_height: int
    latent_width: int
    text_chunks: int


@dataclass(frozen=True)
class Profile:
    smallest: Shape
    # TensorRT picks the kernels that are fastest at this one.
    usual: Shape
    largest: Shape

    @property
    def shapes(self) -> tuple[Shape, Shape, Shape]:
        return self.smallest, self.usual, self.largest

    def nearest(self, shape: Shape) -> Shape:
        return Shape(*map(min, map(max, shape, self.smallest), self.largest))

    def takes(self, shape: Shape) -> bool:
        return self.nearest(shape) == shape
