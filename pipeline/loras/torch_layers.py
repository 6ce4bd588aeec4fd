"""Applies LoRA inputs to a PyTorch model. export/passes/lora_inputs.py does the same in ONNX."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..engines import Tensors
from .layout import UNUSED_RANK, LoraLayer


@contextmanager
def applying_loras(layers: Iterable[tuple[nn.Module, LoraLayer]], inputs: Tensors) -> Iterator[None]:
    """Within this context, each of the layers adds its LoRAs' output to its own."""
    with ExitStack() as hooks:
        for module, layer in layers:
            factors = inputs[layer.input_name]
            if factors.shape[1] != UNUSED_RANK:
                hook = partial(_add_lora, factors[:, :, layer.down], factors[:, :, layer.up])
                hooks.enter_context(module.register_forward_hook(hook))
        yield


def _add_lora(down: Tensor, up: Tensor, module: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
    add: Callable[..., Tensor] = _add_to_linear
    if isinstance(module, nn.Conv2d):
        add = partial(_add_to_convolution, module)
    return add(arguments[0], output, down.to(output.dtype), up.to(output.dtype))


def _add_to_linear(tokens: Tensor, output: Tensor, down: Tensor, up: Tensor) -> Tensor:
    # A timestep's embedding has no axis of tokens, so it gets one.
    hidden = tokens.reshape(len(tokens), -1, tokens.shape[-1]) @ down.mT
    return torch.baddbmm(output.reshape(len(output), -1, output.shape[-1]), hidden, up).view_as(output)


def _add_to_convolution(conv: nn.Conv2d, pixels: Tensor, output: Tensor, down: Tensor, up: Tensor) -> Tensor:
    # Channels are last in memory, so these permutations move nothing.
    tokens, by_pixel = pixels.permute(0, 2, 3, 1), output.permute(0, 2, 3, 1)
    if conv.kernel_size == (1, 1):
        return _add_to_linear(tokens, by_pixel, down, up).permute(0, 3, 1, 2)
    kernels = down.unflatten(2, (*conv.kernel_size, conv.in_channels)).permute(0, 1, 4, 2, 3)
    hidden = torch.cat(
        [
            functional.conv2d(image[None], kernel, stride=conv.stride, padding=conv.padding)
            for image, kernel in zip(pixels, kernels, strict=True)
        ]
    )
    added = torch.baddbmm(by_pixel.flatten(1, 2), hidden.flatten(2).mT, up)
    return added.view(by_pixel.shape).permute(0, 3, 1, 2)
