"""Enlarges a first pass's pixels or latents on the device, for the second pass to start from."""

import math

import numpy as np
from PIL import Image
from torch import Tensor
from torch.nn.functional import pixel_shuffle, pixel_unshuffle

from ..engines.device import Device
from ..models.architecture import Architecture
from ..request.params import GenerationParams


def enlarge_pixels(pixels: Tensor, first: GenerationParams, second: GenerationParams, device: Device) -> Tensor:
    """Takes the VAE's output for the first pass, and returns its input for the second."""
    pixels = pixels[..., : first.height, : first.width].clamp(-1, 1)
    return _enlarge(pixels, first, second, 1, Image.Resampling.LANCZOS, device).clamp(-1, 1)


def enlarge_latents(
    latents: Tensor, first: GenerationParams, second: GenerationParams, architecture: Architecture, device: Device
) -> Tensor:
    # Where each position packs several of the VAE's own, its neighbours are in its channels.
    patch = architecture.vae_patch_size
    scale = architecture.vae_scale // patch
    enlarged = _enlarge(pixel_shuffle(latents, patch), first, second, scale, Image.Resampling.BILINEAR, device)
    return pixel_unshuffle(enlarged, patch)


def _enlarge(
    values: Tensor,
    first: GenerationParams,
    second: GenerationParams,
    scale: int,
    method: Image.Resampling,
    device: Device,
) -> Tensor:
    """Enlarges the values to cover the second pass, about their centre. Each stands for `scale` pixels a side.

    PyTorch has no Lanczos filter on a GPU. But a resize is one matrix for each axis, and Pillow gives that matrix when
    it resizes the identity.
    """
    factor = max(second.width / first.width, second.height / first.height)
    matrices = []
    for axis, length in enumerate((values.shape[3], values.shape[2])):
        side, new_side = first.size[axis] / scale, second.size[axis] / scale
        margin = max(0, (side - new_side / factor) / 2)
        identity = Image.fromarray(np.eye(length, dtype=np.float32))
        matrix = identity.resize((length, math.ceil(new_side)), method, (0, margin, length, side - margin))
        padding = second.padded_size[axis] // scale - matrix.height
        matrices.append(device.upload(np.pad(np.asarray(matrix), [(0, padding), (0, 0)], "edge")))
    across, down = matrices
    return down @ values @ across.T
