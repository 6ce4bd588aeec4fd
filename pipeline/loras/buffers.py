"""The memory that a call's LoRA inputs are written to."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ..engines import Tensors
from ..engines.device import Device
from ..engines.idle import IdleRelease
from ..spec.graph_inputs import buffer_lengths, largest_input_shapes
from ..spec.manifest import Manifest


class GpuBuffers:
    """The very buffers that one graph's engine reads, so that the factors are copied only once."""

    def __init__(self, graph: str, manifest: Manifest, device: Device, dtype: torch.dtype) -> None:
        architecture, self._device = manifest.architecture, device
        lengths = buffer_lengths(largest_input_shapes, graph, manifest.profiles[graph], architecture)
        self._buffers = {
            name: device.shared_buffer(name, lengths[name], dtype) for name in architecture.lora_inputs(graph)
        }

    @contextmanager
    def borrow(self) -> Iterator[Tensors]:
        """Other pipelines fill the same buffers, so none may come between this filling and its call."""
        with self._device.exclusively():
            yield self._buffers


class CpuBuffers:
    """Buffers that are reused until the pipeline falls idle. Allocating them for every call would cost a fifth more."""

    def __init__(self) -> None:
        self._free: list[Tensors] = []
        self._idle = IdleRelease()

    @contextmanager
    def borrow(self) -> Iterator[Tensors]:
        """Calls may overlap, so each gets buffers of its own."""
        with self._idle.after(self._free.clear):
            try:
                buffers = self._free.pop()
            except IndexError:
                buffers = {}
            yield buffers
            self._free.append(buffers)


def view_of(buffers: Tensors, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Returns the start of a flat buffer, in this shape. A CPU's buffer grows to fit, and a GPU's always fits."""
    length = math.prod(shape)
    if name not in buffers or len(buffers[name]) < length:
        buffers[name] = torch.empty(length, dtype=dtype)
    return buffers[name][:length].view(shape)
