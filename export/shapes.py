"""The profiles that cover every shape that a pipeline admits."""

import math

from ..client.fields import MAX_ROWS
from ..pipeline.models.architecture import Architecture
from ..pipeline.spec.manifest import MAX_CHUNKS, TEXT_ROWS, Limits
from ..pipeline.spec.profiles import Profile, Shape


def plan_profiles(architecture: Architecture, limits: Limits) -> dict[str, list[Profile]]:
    """Three for each picture graph: batches of common sizes, one wide picture, and one tall picture.

    A profile bounds each axis apart, and its memory is sized for all the bounds at once. A single one would need
    room for `max_batch` squares of the longest side. Each of these needs room for about two of the largest pictures.
    """

    def latent(pixels: float) -> int:
        return architecture.padded((max(1, int(pixels)), 1))[0] // architecture.vae_scale

    native = (latent(architecture.native_height), latent(architecture.native_width))
    # No admitted picture has both sides above the first, or either above the second.
    short, long = latent(math.isqrt(limits.max_area)), latent(limits.max_side)
    affordable = latent(1.5 * math.sqrt(limits.max_area / limits.max_batch))
    common = min(short, max(*native, min(affordable, max(native) * 3 // 2)))

    def profile(smallest: Shape, usual: Shape, largest: Shape) -> Profile:
        return Profile(smallest, Profile(smallest, smallest, largest).nearest(usual), largest)

    def cover(picture_rows: int, batch_rows: int, lone_rows: int, chunks: int) -> list[Profile]:
        batches = profile(Shape(1, 1, 1, 1), Shape(picture_rows, *native, 1), Shape(batch_rows, common, common, chunks))
        if common == long:
            return [batches]
        wide = profile(
            Shape(1, 1, common + 1, 1),
            Shape(picture_rows, min(native), max(native) * 3 // 2, 1),
            Shape(lone_rows, short, long, chunks),
        )
        return [batches, wide, Profile(*map(_turned, wide.shapes))]

    rows = architecture.guided_rows
    unet, vae = cover(rows, rows * limits.max_batch, rows, MAX_CHUNKS), cover(1, 1, 1, 1)
    if limits.vae_tile and (tile := latent(limits.vae_tile)) < long:
        vae = [profile(Shape(1, 1, 1, 1), Shape(1, *native, 1), Shape(1, tile, tile, 1))]
    profiles = {
        "text_encoder": [Profile(Shape(1, 1, 1, 1), Shape(2, 1, 1, 1), Shape(TEXT_ROWS, 1, 1, 1))],
        **dict.fromkeys(architecture.denoisers, unet),
        "vae_encoder": vae,
        "vae_decoder": vae,
        "safety_checker": [Profile(Shape(1, 1, 1, 1), Shape(1, 1, 1, 1), Shape(MAX_ROWS, 1, 1, 1))],
    }
    return {graph: profiles[graph] for graph in architecture.graphs}


def _turned(shape: Shape) -> Shape:
    return shape._replace(latent_height=shape.latent_width, latent_width=shape.latent_height)
