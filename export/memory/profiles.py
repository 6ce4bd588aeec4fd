"""Chooses the TensorRT optimization profiles that cover every shape that a pipeline admits.

A profile bounds each axis separately, and its memory is sized for all the bounds at once. A single profile would need
memory for `max_batch` squares of the longest side. A wide one and a tall one each need memory for about two of the
largest images. A call goes to the first profile that takes it.
"""

import math

from ...client.fields import MAX_ROWS
from ...pipeline.engines import TENSORRT
from ...pipeline.models.architecture import VAE_GRAPHS, Architecture
from ...pipeline.models.transformer import DiffusionTransformer
from ...pipeline.spec.capacity import max_reference_tokens, text_batch_size
from ...pipeline.spec.manifest import Limits
from ...pipeline.spec.profiles import Profile, Shape

_SMALLEST = Shape(1, 1, 1, 1)
# The most chunks in a prompt. To CLIP, 4,000 characters of English are about 900 tokens as sentences,
# and 1,400 as a list of tags.
_MOST_CHUNKS = 20
# TensorRT sets scratch memory aside for every token in the batch, so an image with a longer prompt runs alone.
_MOST_CHUNKS_IN_A_BATCH = 8


def usual_side(architecture: Architecture) -> int:
    """Returns the longest side of the most requested sizes: 896 px for SD 1.5's photos, 1344 for SDXL's own sizes."""
    native = max(architecture.native_width, architecture.native_height)
    if native <= 512:
        return native * 7 // 4
    return native * 21 // 16


def plan_profiles(
    architecture: Architecture,
    limits: Limits,
    batch_side: int | None = None,
    vae_side: int | None = None,
    denoiser_engine: str = TENSORRT,
) -> dict[str, list[Profile]]:
    """Returns each graph's profiles.

    Images with sides up to `batch_side` can share a call. With `vae_side`, the VAE's profiles take no longer side.
    """

    def latent(pixels: int) -> int:
        return architecture.padded((max(1, pixels), 1))[0] // architecture.vae_scale

    native = (latent(architecture.native_height), latent(architecture.native_width))
    # No admitted image has both sides above `short`, or either side above `long`.
    short, long = latent(math.isqrt(limits.max_area)), latent(limits.max_side)

    def single_image_profiles(batch_size: int, chunks: int, longest: int, references: int = 0) -> list[Profile]:
        side = min(short, longest)
        wide = _profile(_SMALLEST, Shape(batch_size, *native, 1), Shape(batch_size, side, longest, chunks, references))
        if side == longest:
            return [wide]
        upright = Shape(batch_size, max(native) * 3 // 2, min(native), 1)
        return [wide, _profile(Shape(1, side + 1, 1, 1), upright, Shape(batch_size, longest, side, chunks, references))]

    chunks, chunks_in_a_batch = _MOST_CHUNKS, _MOST_CHUNKS_IN_A_BATCH
    if isinstance(architecture, DiffusionTransformer):
        chunks = chunks_in_a_batch = architecture.most_denoiser_chunks
    # An image with reference photos runs alone, since it may have as many tokens as a batch.
    references = max_reference_tokens(architecture, limits)
    # The kernels are tuned for one image, as on a quiet server, and for a full batch, as on a busy one.
    denoiser = single_image_profiles(architecture.cfg_batch_size, chunks, long, references)
    if limits.max_batch > 1:
        if isinstance(architecture, DiffusionTransformer) and denoiser_engine == TENSORRT:
            denoiser = [_with_dynamic_batch(profile) for profile in denoiser]
        batch_size = architecture.cfg_batch_size * limits.max_batch
        side = min(latent(batch_side or usual_side(architecture)), short * 9 // 8, long)
        denoiser.append(
            _profile(_SMALLEST, Shape(batch_size, *native, 1), Shape(batch_size, side, side, chunks_in_a_batch))
        )

    vae_sides = [latent(side) for side in (limits.vae_tile, vae_side) if side]
    profiles = {
        "text_encoder": [_profile(_SMALLEST, Shape(2, 1, 1, 1), Shape(text_batch_size(architecture), 1, 1, 1))],
        **dict.fromkeys(architecture.denoisers, denoiser),
        **dict.fromkeys(VAE_GRAPHS, single_image_profiles(1, 1, min([long, *vae_sides]))),
        "safety_checker": [_profile(_SMALLEST, _SMALLEST, Shape(MAX_ROWS, 1, 1, 1))],
    }
    return {graph: profiles[graph] for graph in architecture.graphs}


def _with_dynamic_batch(profile: Profile) -> Profile:
    """TensorRT lays many weights out differently for a batch that is always 1, and its plan would hold both copies."""
    largest = profile.max_shape
    return Profile(profile.min_shape, profile.opt_shape, largest._replace(batch_size=max(2, largest.batch_size)))


def _profile(smallest: Shape, usual: Shape, largest: Shape) -> Profile:
    """Makes a profile whose optimal shape is as near to `usual` as its bounds allow."""
    return Profile(smallest, Profile(smallest, smallest, largest).nearest(usual), largest)
