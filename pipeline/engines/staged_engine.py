"""An engine whose tensors lie in fixed buffers, as TensorRT, ONNX Runtime and CUDA graphs all need.

Bound memory must be aligned and must outlive the work, which a caller's slice may not. A CUDA graph fixes addresses.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch

from ...client.errors import ServerError
from ..models.architecture import Architecture, Shapes
from ..spec.graph_inputs import ShapesOf, buffer_lengths, dtype_of, largest_input_shapes, output_shapes, shape_of
from ..spec.profiles import Profile
from . import OUTPUT, Binder, Tensors
from .device import Device

# For each graph. With four images a call, that is every batch of two sizes, or five sizes and some of their batches.
CUDA_GRAPHS_KEPT = 8


@dataclass
class _Binding:
    """The graph, bound to the buffers at one shape."""

    inputs: Tensors
    outputs: Tensors
    # It is kept beside `replay`, since it holds TensorRT's context, which a CUDA graph needs for as long as it lives.
    enqueue: Callable[[], None]
    replay: Callable[[], None] | None = None


class StagedEngine:
    """Copies inputs into fixed buffers, runs the graph there, and copies the outputs out.

    One thread at a time may call it. With `captures`, a shape that comes again is replayed as a CUDA graph.
    """

    def __init__(
        self,
        graph: str,
        binder: Binder,
        architecture: Architecture,
        profiles: list[Profile],
        device: Device,
        captures: bool,
    ) -> None:
        self._graph, self.binder, self._architecture = graph, binder, architecture
        self._profiles, self._device, self._captures = profiles, device, captures
        self._input_buffers = self._allocate(largest_input_shapes)
        self._output_buffers = self._allocate(output_shapes)
        # The least recently used comes first. Not an LRUCache: the device must be idle before one is dropped.
        self._bindings: OrderedDict[Hashable, _Binding] = OrderedDict()

    @torch.inference_mode()
    def run(self, inputs: Tensors, outputs: Sequence[str] = OUTPUT) -> Tensors:
        shapes = frozenset((name, tensor.shape) for name, tensor in inputs.items())
        known = self._bindings.pop(shapes, None)
        binding = known or self._bind(inputs)
        for name, tensor in inputs.items():
            binding.inputs[name].copy_(tensor)
        # A shape's first run does set-up that must not be recorded.
        if known and not binding.replay:
            binding.replay = self._device.capture(binding.enqueue)
        launch = binding.replay or binding.enqueue
        launch()
        if self._captures:
            self._bindings[shapes] = binding
        return {name: binding.outputs[name].clone() for name in outputs}

    def _bind(self, like: Tensors) -> _Binding:
        shape = shape_of(self._graph, like, self._architecture)
        if not any(profile.takes(shape) for profile in self._profiles):
            raise ServerError(f"no profile of the {self._graph} takes {shape}")
        if len(self._bindings) >= CUDA_GRAPHS_KEPT:
            # What is dropped must not be running.
            self._device.synchronize()
            self._bindings.popitem(last=False)
        inputs = _views(self._input_buffers, {name: tuple(tensor.shape) for name, tensor in like.items()})
        outputs = _views(self._output_buffers, output_shapes(self._graph, shape, self._architecture))
        return _Binding(inputs, outputs, self.binder.bind(inputs, outputs))

    def _allocate(self, shapes_of: ShapesOf) -> Tensors:
        """Makes a flat buffer for each tensor, large enough for any profile."""
        buffers = {}
        for name, length in buffer_lengths(shapes_of, self._graph, self._profiles, self._architecture).items():
            dtype = getattr(torch, dtype_of(name, self._architecture))
            if name in self._architecture.lora_inputs(self._graph):
                buffers[name] = self._device.shared_buffer(name, length, dtype)
            else:
                buffers[name] = torch.empty(length, dtype=dtype, device=self._device.torch_device)
        return buffers


def _views(buffers: Tensors, shapes: Shapes) -> Tensors:
    return {name: buffers[name][: math.prod(shape)].view(shape) for name, shape in shapes.items()}
