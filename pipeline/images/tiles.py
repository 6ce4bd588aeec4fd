"""Decides which images go through the VAE in tiles, and where the tiles lie, as diffusers' `enable_tiling` does."""

from ..models.architecture import Size
from ..request.params import GenerationParams
from ..spec.manifest import Manifest


def tile_for(params: GenerationParams, manifest: Manifest) -> int | None:
    """Returns the tiles' side in pixels, or None for no tiling. Free memory plays no part: tiles change the image."""
    return tile_for_size(params.padded_size, manifest)


def tile_for_size(size: Size, manifest: Manifest) -> int | None:
    tile = manifest.limits.vae_tile
    return tile if tile and max(size) > tile else None


def stride_of(tile: int) -> int:
    """The distance between two tiles, which overlap by a quarter."""
    return tile * 3 // 4


def spans(length: int, tile: int) -> list[slice]:
    """Returns each tile's range along one side."""
    return [slice(start, min(start + tile, length)) for start in range(0, length, stride_of(tile))]


def vae_call_areas(params: GenerationParams, manifest: Manifest) -> list[int]:
    """Returns the pixels of each call that takes this image through one half of the VAE."""
    if not (tile := tile_for(params, manifest)):
        return [params.area]
    widths, heights = ([span.stop - span.start for span in spans(side, tile)] for side in params.padded_size)
    return [width * height for width in widths for height in heights]
