"""Runs one graph in ONNX Runtime."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch

from ...client.errors import ServerError
from ...hardware.cpus import cpu_cores
from ..models.architecture import VAE_GRAPHS
from ..spec.graph_inputs import Arrays
from . import OUTPUT, Tensors
from .device import Device
from .idle import IdleRelease
from .thread_choice import ThreadChoice

CPU_PROVIDER, CUDA_PROVIDER = "CPUExecutionProvider", "CUDAExecutionProvider"
# By default cuDNN tries every algorithm at each new size, and the memory pool doubles whenever it grows.
_CUDA_OPTIONS = {"cudnn_conv_algo_search": "HEURISTIC", "arena_extend_strategy": "kSameAsRequested"}
_ERRORS, _FATAL = 3, 4
# Weights of up to this many bytes are worth holding twice.
_SMALL_WEIGHTS = 100 * 2**20
# The graphs share the cores, so each must know of the others' calls.
_thread_choice = ThreadChoice()


class OnnxEngine:
    """ONNX Runtime on the CPU. `concurrent_calls` is how many threads may call it at once."""

    def __init__(self, graph: str, path: Path, concurrent_calls: int = 1) -> None:
        self._graph = graph
        # Each half of the VAE runs once an image and needs gigabytes. A pool would add half as much again.
        open_session = partial(_open_session, path, CPU_PROVIDER, {}, pooled=graph not in VAE_GRAPHS)
        self._session = open_session(cpu_cores())
        self._session_with_few_threads = None
        if concurrent_calls > 1 and sum(file.stat().st_size for file in path.parent.iterdir()) <= _SMALL_WEIGHTS:
            # Each caller's own thread works too, and more threads than cores only get in each other's way.
            self._session_with_few_threads = open_session(cpu_cores() - concurrent_calls + 1)
        self._idle = IdleRelease()

    def run(self, inputs: Tensors, outputs: Sequence[str] = OUTPUT) -> Tensors:
        arrays = {name: np.ascontiguousarray(tensor.numpy()) for name, tensor in inputs.items()}
        with self._idle.after(partial(self._empty_pools, arrays)), self._choose_session(arrays) as session:
            results = session.run(outputs, arrays)
        return dict(zip(outputs, map(torch.from_numpy, results), strict=True))

    @contextmanager
    def _choose_session(self, inputs: Arrays) -> Iterator[onnxruntime.InferenceSession]:
        if not self._session_with_few_threads:
            yield self._session
            return
        with _thread_choice.wants_few(self._graph, next(iter(inputs.values())).size) as wants_few:
            yield self._session_with_few_threads if wants_few else self._session

    def _empty_pools(self, inputs: Arrays) -> None:
        """Empties the memory pools. Only the end of a call does that, so this makes one that is stopped at once."""
        options = onnxruntime.RunOptions()
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        options.terminate, options.log_severity_level = True, _FATAL
        for session in filter(None, [self._session, self._session_with_few_threads]):
            with suppress(Exception):
                session.run(OUTPUT, inputs, options)


class OnnxBinder:
    """ONNX Runtime on a GPU, with I/O binding, on the device's own stream."""

    def __init__(self, graph: str, path: Path, device: Device) -> None:
        index = device.torch_device.index or 0
        options = {**_CUDA_OPTIONS, "device_id": str(index), "user_compute_stream": str(device.stream)}
        self._session = _open_session(path, CUDA_PROVIDER, options, cpu_cores(), pooled=True)
        self._run_options = onnxruntime.RunOptions()
        self._run_options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        if graph in VAE_GRAPHS:
            # Each session has a pool of its own, and the VAE's would keep gigabytes from the denoiser.
            self._run_options.add_run_config_entry("memory.enable_memory_arena_shrinkage", f"gpu:{index}")

    def bind(self, inputs: Tensors, outputs: Tensors) -> Callable[[], None]:
        binding = self._session.io_binding()
        for tensors, bind in ((inputs, binding.bind_input), (outputs, binding.bind_output)):
            for name, tensor in tensors.items():
                dtype, device = np.dtype(str(tensor.dtype).removeprefix("torch.")), tensor.device
                bind(name, device.type, device.index or 0, dtype.type, tuple(tensor.shape), tensor.data_ptr())
        return partial(self._session.run_with_iobinding, binding, self._run_options)


def _open_session(
    path: Path, provider: str, provider_options: dict[str, str], threads: int, pooled: bool
) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _ERRORS
    # Left to itself, ONNX Runtime ignores a container's limit, and pins its threads to cores.
    options.intra_op_num_threads = threads
    # Each graph has its own threads. Threads that spin while they wait starve the other graphs.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # Sizes vary from call to call, so a memory pattern is seldom used twice.
    options.enable_mem_pattern = False
    options.enable_cpu_mem_arena = options.enable_mem_reuse = pooled
    session = onnxruntime.InferenceSession(path, options, [provider], [provider_options])
    # It takes to the CPU with only a line in its log: now if the provider won't load, later if a call fails.
    session.disable_fallback()
    if provider not in session.get_providers():
        raise ServerError(f"ONNX Runtime could not load its {provider}; `ops doctor` looks for the cause")
    return session
