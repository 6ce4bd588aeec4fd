"""Runs one graph in ONNX Runtime."""

import threading
import time
from pathlib import Path

import numpy as np
import onnxruntime

from ...client.errors import ServerError
from ..batches import Tensors
from . import CPU, CUDA, cpu_cores

# By default cuDNN tries every algorithm at each new size, and the memory pool doubles whenever it grows.
_CUDA_OPTIONS = {"cudnn_conv_algo_search": "HEURISTIC", "arena_extend_strategy": "kSameAsRequested"}
# Weights of up to this many bytes are worth holding twice.
_SMALL_WEIGHTS = 200 * 2**20
# For this long after two calls overlapped, the next is likely to as well.
_OVERLAP_SECONDS = 0.05


class OnnxEngine:
    def __init__(self, graph: str, path: Path, provider: str = CPU, device: int = 0, lanes: int = 1) -> None:
        self._session = self._overlapping_session = _open_session(path, provider, device, cpu_cores())
        if lanes > 1 and sum(file.stat().st_size for file in path.parent.iterdir()) <= _SMALL_WEIGHTS:
            # Each caller's own thread works too, and more threads than cores only get in each other's way.
            self._overlapping_session = _open_session(path, provider, device, cpu_cores() - lanes + 1)
        self._lock = threading.Lock()
        self._calls = 0
        self._overlapped_at = -_OVERLAP_SECONDS
        self._run_options = onnxruntime.RunOptions()
        if graph.startswith("vae_") and provider in (CPU, CUDA):
            # Each half runs once a picture and needs gigabytes, which would otherwise lie idle between pictures.
            arena = f"gpu:{device}" if provider == CUDA else "cpu:0"
            self._run_options.add_run_config_entry("memory.enable_memory_arena_shrinkage", arena)

    def run(self, inputs: Tensors) -> np.ndarray:
        overlaps = self._count_calls(1)
        try:
            session = self._overlapping_session if overlaps else self._session
            return session.run(None, inputs, self._run_options)[0]
        finally:
            self._count_calls(-1)

    def _count_calls(self, change: int) -> bool:
        with self._lock:
            if max(self._calls, self._calls + change) > 1:
                self._overlapped_at = time.monotonic()
            self._calls += change
            return time.monotonic() < self._overlapped_at + _OVERLAP_SECONDS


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
