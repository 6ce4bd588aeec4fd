"""Runs one TensorRT plan."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ...client.errors import ServerError
from ..batches import OUTPUT, Tensors

if TYPE_CHECKING:
    from .cuda_device import CudaDevice

Shapes = dict[str, tuple[int, ...]]


@dataclass
class _Context:
    """One profile's execution context."""

    execution: Any
    smallest: Shapes
    largest: Shapes
    shapes: Shapes | None = None
    # A CUDA graph. It holds only as long as the context keeps its shapes.
    launch: Callable[[], None] | None = None

    def takes(self, shapes: Shapes) -> bool:
        return all(
            len(shape) == len(self.largest[name])
            and all(a <= b <= c for a, b, c in zip(self.smallest[name], shape, self.largest[name], strict=True))
            for name, shape in shapes.items()
        )

    def reshape(self, shapes: Shapes) -> None:
        self.shapes = self.launch = None
        accepted = [self.execution.set_input_shape(name, shape) for name, shape in shapes.items()]
        if not all(accepted):
            raise ServerError(f"TensorRT refused the shapes {shapes}")

    def shape_of(self, name: str) -> tuple[int, ...]:
        return tuple(self.execution.get_tensor_shape(name))


class TensorRtEngine:
    """All its memory is taken at the start, so it can't run out under load. One thread at a time may call it."""

    def __init__(self, trt: Any, device: "CudaDevice", path: Path, use_cuda_graphs: bool) -> None:
        self._device = device
        self._use_cuda_graphs = use_cuda_graphs
        # TensorRT's objects don't keep their makers alive.
        self._logger = trt.Logger(trt.Logger.WARNING)
        self._runtime = trt.Runtime(self._logger)
        self._engine = engine = self._runtime.deserialize_cuda_engine(path.read_bytes())
        if engine is None:
            raise ServerError(f"TensorRT {trt.__version__} could not load {path.name}; run `ops build`")
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        self._types = {name: np.dtype(trt.nptype(engine.get_tensor_dtype(name))) for name in names}
        self._inputs = [name for name in names if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        profiles = range(engine.num_optimization_profiles)
        self.scratch_sizes = [engine.get_device_memory_size_for_profile_v2(profile) for profile in profiles]
        # The contexts never run at once, so they share their scratch memory and their tensors.
        scratch = device.allocate(engine.device_memory_size_v2)
        self._contexts = [self._open_context(trt, profile, scratch) for profile in profiles]
        self._addresses = {
            name: device.allocate(dtype.itemsize * max(math.prod(each.shape_of(name)) for each in self._contexts))
            for name, dtype in self._types.items()
        }
        for context in self._contexts:
            for name, address in self._addresses.items():
                context.execution.set_tensor_address(name, address)

    def run(self, inputs: Tensors, outputs: Sequence[str] = OUTPUT) -> Tensors:
        arrays = {name: np.ascontiguousarray(array, self._types[name]) for name, array in inputs.items()}
        shapes = {name: array.shape for name, array in arrays.items()}
        context = next((context for context in self._contexts if context.takes(shapes)), None)
        if context is None:
            raise ServerError(f"No TensorRT profile takes the shapes {shapes}")

        def enqueue() -> bool:
            return context.execution.execute_async_v3(self._device.stream)

        self._device.make_current()
        if shapes != context.shapes:
            context.reshape(shapes)
        elif self._use_cuda_graphs and context.launch is None:
            # Only at the second call with these shapes: the first does set-up that must not be recorded.
            context.launch = self._device.capture(enqueue)
            self._use_cuda_graphs = context.launch is not None
        for name, array in arrays.items():
            self._device.upload(array, self._addresses[name])
        if context.launch:
            context.launch()
        elif not enqueue():
            raise ServerError("TensorRT could not run the graph; the server's log has the details")
        results = {name: np.empty(context.shape_of(name), self._types[name]) for name in outputs}
        for name, result in results.items():
            self._device.download(self._addresses[name], result)
        context.shapes = shapes
        return results

    def _open_context(self, trt: Any, profile: int, scratch: int) -> _Context:
        engine = self._engine
        execution = engine.create_execution_context(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        if execution is None or not execution.set_optimization_profile_async(profile, self._device.stream):
            raise ServerError("TensorRT could not make a context; free some GPU memory, or export a smaller --max-size")
        self._device.wait()
        execution.set_device_memory(scratch, engine.device_memory_size_v2)
        bounds = {name: engine.get_tensor_profile_shape(name, profile) for name in self._inputs}
        context = _Context(
            execution,
            smallest={name: tuple(shapes[0]) for name, shapes in bounds.items()},
            largest={name: tuple(shapes[2]) for name, shapes in bounds.items()},
        )
        context.reshape(context.largest)
        return context
