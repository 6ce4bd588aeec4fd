"""Converts between 8-bit pixels and the VAE's tensors. That happens on the device, so only 8 bits are copied."""

import numpy as np
import torch
from torch import Tensor

from ..engines.device import Device
from ..models.architecture import Size
from .compositing import repeat_edges


def upload_padded(pixels: np.ndarray, size: Size, device: Device) -> Tensor:
    """Pads [height, width, channels] to `size`, and uploads it as [1, channels, height, width]."""
    return device.upload(repeat_edges(pixels, size)).permute(2, 0, 1)[None]


def to_vae_input(pixels: Tensor) -> Tensor:
    return pixels.to(torch.float32, memory_format=torch.contiguous_format) / 255 * 2 - 1


def from_vae_output(decoded: Tensor, size: Size) -> Tensor:
    """Crops the padding off, and returns [height, width, 3] in 8 bits."""
    levels = (decoded[0, :, : size[1], : size[0]] * 0.5 + 0.5).clamp(0, 1) * 255
    return levels.round().to(torch.uint8).permute(1, 2, 0).contiguous()
