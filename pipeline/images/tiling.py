"""Takes a picture through the VAE in overlapping tiles, where the whole of it would not fit in memory.

The tiles and their blending are those of diffusers' `enable_tiling`.
"""

from collections.abc import Awaitable, Callable

import numpy as np

from ...hardware.cgroups import free_memory
from ..batches import OutOfMemoryError
from ..spec.manifest import TILE_STEP, Manifest

Vae = Callable[[np.ndarray], Awaitable[np.ndarray]]

# At its peak the VAE holds about this many fp32 copies of its widest full-size layer.
_COPIES = 5


async def run_vae(vae: Vae, tensor: np.ndarray, manifest: Manifest, on_gpu: bool) -> tuple[np.ndarray, str | None]:
    """`tensor` is one picture's pixels or latents. Returns the output, and a warning if it took tiles."""
    architecture = manifest.architecture
    pixels_a_cell = 1 if tensor.shape[1] == 3 else architecture.vae_scale
    height, width = (side * pixels_a_cell for side in tensor.shape[2:])
    failure = None
    tiles = _tile_sizes(max(height, width), manifest)
    for tile in tiles:
        need = min(tile, height) * min(tile, width) * architecture.vae_channels * 4 * _COPIES
        # A GPU fails a call that is too large. On a CPU, the kernel would kill the process.
        if not on_gpu and tile != tiles[-1] and _is_short_of(need):
            continue
        try:
            if tile >= max(height, width):
                return await vae(tensor), None
            output = await _run_in_tiles(vae, tensor, tile // pixels_a_cell)
            return output, f"the VAE worked in tiles of {tile} px to save memory, which changes the picture slightly"
        except OutOfMemoryError as error:
            failure = error
    assert failure
    raise failure


def _is_short_of(size: int) -> bool:
    # Looking takes longer than a small picture does.
    return size > 2**27 and size > free_memory()


def _tile_sizes(long_side: int, manifest: Manifest) -> list[int]:
    """From the best to the smallest. Far below the native size, the tiles' colours would differ plainly."""
    first = min(long_side, manifest.limits.vae_tile or long_side)
    native = min(manifest.architecture.native_width, manifest.architecture.native_height)
    smaller = {max(1, side // TILE_STEP) * TILE_STEP for side in (native, native // 2)}
    return [first, *sorted((tile for tile in smaller if tile < first), reverse=True)]


async def _run_in_tiles(vae: Vae, tensor: np.ndarray, tile: int) -> np.ndarray:
    stride = tile * 3 // 4
    above: list[np.ndarray] = []
    bands = []
    for top in range(0, tensor.shape[2], stride):
        row: list[np.ndarray] = []
        for column, left in enumerate(range(0, tensor.shape[3], stride)):
            piece = tensor[..., top : top + tile, left : left + tile]
            output = await vae(piece)
            kept, overlap = (side * output.shape[3] // piece.shape[3] for side in (stride, tile - stride))
            if above:
                _fade_in(output.swapaxes(2, 3), above[column].swapaxes(2, 3), overlap)
            if row:
                _fade_in(output, row[-1], overlap)
            row.append(output)
        bands.append(np.concatenate([output[..., :kept, :kept] for output in row], axis=3))
        above = row
    return np.concatenate(bands, axis=2)


def _fade_in(tile: np.ndarray, before: np.ndarray, overlap: int) -> None:
    """Along the last axis, from the end of the tile before it."""
    overlap = min(overlap, tile.shape[-1], before.shape[-1])
    share = np.arange(overlap, dtype=np.float32) / overlap
    tile[..., :overlap] = before[..., -overlap:] * (1 - share) + tile[..., :overlap] * share
