"""The tile sizes that the VAE may be given when a whole image does not fit in memory."""

import math

from ..models.architecture import Architecture
from .manifest import TILE_STEP


def usual_tiles(architecture: Architecture) -> list[int]:
    """Tile sizes from twice the native size down to it."""
    return _tiles(architecture, (2, 1.75, 1.5, 1.3125, 1.1875, 1))


def small_tiles(architecture: Architecture) -> list[int]:
    """Smaller sizes, which change even an image of the native size. Any smaller, and tiles' colours would differ."""
    return _tiles(architecture, (0.75, 0.5))


def _tiles(architecture: Architecture, factors: tuple[float, ...]) -> list[int]:
    native = max(architecture.native_width, architecture.native_height)
    return sorted({TILE_STEP * math.ceil(native * factor / TILE_STEP) for factor in factors}, reverse=True)
