"""The tile sizes that the VAE may be given when a whole image does not fit in memory."""

import math

from ..models.architecture import Architecture
from .manifest import TILE_STEP


def tile_step(architecture: Architecture) -> int:
    """A tile is a multiple of this, so that a quarter of it is whole latents."""
    return max(TILE_STEP, 4 * architecture.vae_scale)


def usual_tiles(architecture: Architecture) -> list[int]:
    """Tile sizes from twice the native size down to it."""
    return _tiles(architecture, (2, 1.75, 1.5, 1.3125, 1.1875, 1))


def small_tiles(architecture: Architecture) -> list[int]:
    """Smaller sizes, which change even an image of the native size. Any smaller, and tiles' colours would differ."""
    return _tiles(architecture, (0.75, 0.5))


def _tiles(architecture: Architecture, factors: tuple[float, ...]) -> list[int]:
    native = max(architecture.native_width, architecture.native_height)
    step = tile_step(architecture)
    return sorted({step * math.ceil(native * factor / step) for factor in factors}, reverse=True)
