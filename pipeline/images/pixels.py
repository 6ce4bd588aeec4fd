"""Between 8-bit pixels and the VAE's tensors. The arithmetic is the device's, so only 8 bits travel."""

import numpy as np
import torch
from torch import Tensor

from ..engines.device import Device
from ..models.architecture import Size
from .compositing import repeat_edges


def upload_padded(pixels: np.ndarray, size: Size, device: Device) -> Tensor:
    """From [height, width, channels] to [1, channels, height, width]."""
    return device.upload(repeat_edges(pixels, size)).permute(2, 0, 1)[None]


def to_vae_input(pixels: Tensor) -> Tensor:
    return pixels.to(torch.float32, memory_format=torch.contiguous_format) / 255 * 2 - 1


def from_vae_output(decoded: Tensor, size: Size) -> Tensor:
    levels = (decoded[0, :, : size[1], : size[0]] * 0.5 + 0.5).clamp(0, 1) * 255
    return levels.round().to(torch.uint8).permute(1, 2, 0).contiguous()
