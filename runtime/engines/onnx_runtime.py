"""Runs one graph in ONNX Runtime."""

from pathlib import Path

import numpy as np
import onnxruntime

from ...client.errors import ServerError
from ..batches import Tensors
from . import CPU, CUDA, cpu_cores
from .thread_choice import ThreadChoice

# By default cuDNN tries every algorithm at each new size, and the memory pool doubles whenever it grows.
_CUDA_OPTIONS = {"cudnn_conv_algo_search": "HEURISTIC", "arena_extend_strategy": "kSameAsRequested"}
# Weights of up to this many bytes are worth holding twice.
_SMALL_WEIGHTS = 200 * 2**20


class OnnxEngine:
    def __init__(self, graph: str, path: Path, provider: str = CPU, device: int = 0, lanes: int = 1) -> None:
        self._session = _open_session(path, provider, device, cpu_cores())
        self._session_of_few_threads = None
        if lanes > 1 and sum(file.stat().st_size for file in path.parent.iterdir()) <= _SMALL_WEIGHTS:
            # Each caller's own thread works too, and more threads than cores only get in each other's way.
            self._session_of_few_threads = _open_session(path, provider, device, cpu_cores() - lanes + 1)
        self._choice = ThreadChoice()
        self._run_options = onnxruntime.RunOptions()
        if graph.startswith("vae_") and provider in (CPU, CUDA):
            # Each half runs once a picture and needs gigabytes, which would otherwise lie idle between pictures.
            arena = f"gpu:{device}" if provider == CUDA else "cpu:0"
            self._run_options.add_run_config_entry("memory.enable_memory_arena_shrinkage", arena)

    def run(self, inputs: Tensors) -> np.ndarray:
        if not self._session_of_few_threads:
            return self._session.run(None, inputs, self._run_options)[0]
        with self._choice.wants_few(inputs["sample"].size) as few:
            return (self._session_of_few_threads if few else self._session).run(None, inputs, self._run_options)[0]


def _open_session(path: Path, provider: str, device: int, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    # Left to itself, ONNX Runtime ignores a container's limit, and pins its threads to cores.
    options.intra_op_num_threads = threads
    # Each graph has its own process and threads. Threads that spin while they wait starve the other graphs.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # Sizes vary from call to call, so a memory plan is seldom used twice.
    options.enable_mem_pattern = False
    provider_options = {}
    if provider == CUDA:
        onnxruntime.preload_dlls()  # CUDA and cuDNN, from the wheels that torch brings.
        provider_options = {**_CUDA_OPTIONS, "device_id": str(device)}
    session = onnxruntime.InferenceSession(path, options, [provider], [provider_options])
    # It takes to the CPU with only a line in its log: now if the provider won't load, later if a call fails.
    session.disable_fallback()
    if provider not in session.get_providers():
        raise ServerError(f"ONNX Runtime could not load its {provider}; `ops doctor` looks for the cause")
    return session
