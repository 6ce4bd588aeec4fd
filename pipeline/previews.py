"""Previews: small images of what the denoiser expects, from a decoder that costs almost nothing beside the VAE's."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .engines import Tensors
from .engines.device import Device
from .images.pixels import from_vae_output
from .models.architecture import Architecture
from .sampling.sampler import Sampler

# The decoder is one convolution of this many latent positions a side. Each position becomes this many pixels a side.
KERNEL_SIZE, _PIXELS_PER_POSITION = 3, 2


class PreviewPixels(NamedTuple):
    """A preview on its way to the host. Read `pixels` only once the device has finished the step."""

    pixels: Tensor
    step: int
    steps: int


def preview_layout(architecture: Architecture) -> tuple[int, int]:
    """Returns two factors along a side: from latent positions to a preview's pixels, and from those to the image's."""
    scale = architecture.vae_scale // architecture.vae_patch_size
    pixels_per_position = min(scale, _PIXELS_PER_POSITION)
    return pixels_per_position, scale // pixels_per_position


def neighbourhoods(latents: Tensor, architecture: Architecture) -> Tensor:
    """Returns the convolution's inputs, as [height, width, features]. The last feature is 1, for the bias."""
    latents = functional.pixel_shuffle(latents, architecture.vae_patch_size)
    patches = functional.unfold(functional.pad(latents, [KERNEL_SIZE // 2] * 4, "replicate"), KERNEL_SIZE)
    return functional.pad(patches[0].T, (0, 1), value=1).unflatten(0, latents.shape[2:])


class PreviewDecoder:
    """Turns latents into a small image. export/preview_decoder.py fits its weights to the pipeline's VAE."""

    def __init__(self, weights: Tensor, architecture: Architecture, device: Device) -> None:
        self._weights, self._architecture, self._device = device.upload(weights), architecture, device

    def decode(self, latents: Tensor, size: tuple[int, int]) -> Tensor:
        """Returns [height, width, 3] in 8 bits, on its way to the host. `size` is the image's, without padding."""
        pixels_per_position, reduction = preview_layout(self._architecture)
        latents = self._architecture.from_latents(latents)
        packed = (neighbourhoods(latents, self._architecture) @ self._weights).permute(2, 0, 1)[None]
        # An overflow is reported when the image ends.
        pixels = torch.nan_to_num(functional.pixel_shuffle(packed, pixels_per_position))
        width, height = (math.ceil(side / reduction) for side in size)
        return self._device.download(from_vae_output(pixels, (width, height)))


class PreviewMaker:
    """Makes one image's previews, spread evenly over the steps of all its passes."""

    def __init__(self, decoder: PreviewDecoder, count: int, samplers: list[Sampler]) -> None:
        self._decoder, self._samplers = decoder, samplers
        self._steps = sum(len(sampler.calls) for sampler in samplers)
        self._due = {math.ceil(self._steps * number / (count + 1)) for number in range(1, count + 1)}
        self._latest: PreviewPixels | None = None

    def observe(self, sampler: Sampler, outputs: Tensors) -> None:
        """Makes a preview if one is due. Call it with each step's outputs, before the sampler advances."""
        step = 1 + sum(each.steps_done for each in self._samplers)
        if step in self._due:
            pixels = self._decoder.decode(sampler.estimate_clean_latents(outputs), sampler.params.size)
            self._latest = PreviewPixels(pixels, step, self._steps)

    def take(self) -> PreviewPixels | None:
        """Returns the preview that has been made since the last call, if any."""
        latest, self._latest = self._latest, None
        return latest
