"""Runs one TensorRT plan. TensorRT's calls fail by returning None or False."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...client.errors import ServerError
from . import Tensors
from .device import Device


class TensorRtBinder:
    """TensorRT on a GPU. Its execution contexts all work in the device's shared scratch memory.

    `context_for_each_binding` is needed for CUDA graphs, since changing a context's shapes would invalidate its graph.
    """

    def __init__(self, trt: Any, path: Path, device: Device, context_for_each_binding: bool) -> None:
        self._trt, self._device, self._context_for_each_binding = trt, device, context_for_each_binding
        # TensorRT's objects don't keep their makers alive.
        self._logger = trt.Logger(trt.Logger.WARNING)
        self._runtime = trt.Runtime(self._logger)
        self._engine = engine = self._runtime.deserialize_cuda_engine(path.read_bytes())
        if engine is None:
            raise ServerError(f"TensorRT {trt.__version__} could not load {path.name}; run `ops build`")
        profiles = range(engine.num_optimization_profiles)
        self.scratch_sizes = [engine.get_device_memory_size_for_profile_v2(profile) for profile in profiles]
        self._scratch = device.scratch(max(self.scratch_sizes))
        self._shared_contexts: dict[int, Any] = {}

    def bind(self, inputs: Tensors, outputs: Tensors) -> Callable[[], None]:
        context = self._context_for(self._profile_for(inputs))
        for name, tensor in inputs.items():
            if not context.set_input_shape(name, tuple(tensor.shape)):
                raise ServerError(f"TensorRT refused the shape {tuple(tensor.shape)} for {name}")
        for name, tensor in (*inputs.items(), *outputs.items()):
            if not context.set_tensor_address(name, tensor.data_ptr()):
                raise ServerError(f"the TensorRT plan has no tensor {name}; run `ops build`")

        def enqueue() -> None:
            if not context.execute_async_v3(self._device.stream):
                raise ServerError("TensorRT could not run the graph; the server's log has the details")

        return enqueue

    def _profile_for(self, inputs: Tensors) -> int:
        """Returns the number of the first profile that takes these inputs."""

        def takes(profile: int, name: str) -> bool:
            smallest, _, largest = self._engine.get_tensor_profile_shape(name, profile)
            return all(
                low <= side <= high for low, side, high in zip(smallest, inputs[name].shape, largest, strict=True)
            )

        for profile in range(self._engine.num_optimization_profiles):
            if all(takes(profile, name) for name in inputs):
                return profile
        raise ServerError("the TensorRT plan has other profiles than its manifest says; run `ops build`")

    def _context_for(self, profile: int) -> Any:
        if profile in self._shared_contexts:
            return self._shared_contexts[profile]
        context = self._engine.create_execution_context(self._trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        if context is None or not context.set_optimization_profile_async(profile, self._device.stream):
            raise MemoryError("TensorRT could not make a context")
        context.set_device_memory(self._scratch.data_ptr(), len(self._scratch))
        if not self._context_for_each_binding:
            self._shared_contexts[profile] = context
        return context
