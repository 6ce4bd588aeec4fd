"""Places a model's weights for PyTorch: on the device, in 8 bits there, or on the host until they are used."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize


class _Fetched(nn.Module):
    """A parametrization: the layer gets a copy of its weight on this device and in this type, at each call."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self._device, self._dtype = device, dtype

    def forward(self, weight: Tensor) -> Tensor:
        return weight.to(self._device, self._dtype, non_blocking=True)


def place_weights(model: Any, device: torch.device, dtype: torch.dtype, is_quantized: bool, is_offloaded: bool) -> None:
    """Readies a model on the host to compute in `dtype` on the device. It converts one layer at a time.

    A matrix that is stored in 16 bits stays so, even to compute in fp32. With `is_offloaded` it stays on the host.
    """
    in_blocks = {layer for child in model.children() if isinstance(child, nn.ModuleList) for layer in child.modules()}
    for layer in list(model.modules()):
        if is_quantized and layer in in_blocks and isinstance(layer, nn.Linear):
            _quantize(layer.to(device, torch.float32))
        elif isinstance(layer, nn.Linear | nn.Embedding) and (is_offloaded or layer.weight.itemsize < dtype.itemsize):
            if not is_offloaded:
                _move(layer.weight, device, layer.weight.dtype)
            parametrize.register_parametrization(layer, "weight", _Fetched(device, dtype), unsafe=True)
        for weight in layer.parameters(recurse=False):
            # An 8-bit weight is of a subclass.
            if type(weight) is nn.Parameter:
                _move(weight, device, dtype)
        # They keep their types: a rotary embedding's frequencies need fp32.
        for name, buffer in layer.named_buffers(recurse=False):
            setattr(layer, name, buffer.to(device))


def _move(weight: Tensor, device: torch.device, dtype: torch.dtype) -> None:
    """In place, so that a weight which two layers share stays one."""
    torch.utils.swap_tensors(weight, nn.Parameter(weight.data.to(device, dtype), requires_grad=False))


def _quantize(layer: nn.Linear) -> None:
    """Each row of the weight gets its own scale. The activations stay in floats, so nothing needs calibrating."""
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    # By default it would also let every fp32 product in this process use TF32.
    quantize_(layer, Int8WeightOnlyConfig(set_inductor_config=False))
