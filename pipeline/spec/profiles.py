"""Optimization profiles, in TensorRT's sense: the ranges of shapes that a GPU's graphs are built for."""

from dataclasses import dataclass
from typing import NamedTuple


class Shape(NamedTuple):
    """All that varies between calls to a graph. Each graph ignores the axes that it lacks."""

    batch_size: int
    latent_height: int
    latent_width: int
    text_chunks: int
    # The tokens of all the reference photos, for a model that takes them.
    reference_tokens: int = 0

    def as_list(self) -> list[int]:
        """As it is stored and checksummed. Without reference tokens, that is as in manifest format 1."""
        return list(self if self.reference_tokens else self[:-1])


@dataclass(frozen=True)
class Profile:
    """One range of shapes. Each axis is bounded on its own."""

    min_shape: Shape
    # TensorRT picks the kernels that are fastest at this one.
    opt_shape: Shape
    max_shape: Shape

    @property
    def shapes(self) -> tuple[Shape, Shape, Shape]:
        return self.min_shape, self.opt_shape, self.max_shape

    def nearest(self, shape: Shape) -> Shape:
        """Clamps a shape into the range."""
        return Shape(*map(min, map(max, shape, self.min_shape), self.max_shape))

    def takes(self, shape: Shape) -> bool:
        return self.nearest(shape) == shape
