"""Runs one graph in ONNX Runtime."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import onnxruntime

from ...client.errors import ServerError
from ..batches import OUTPUT, Tensors
from . import CPU, CUDA, cpu_cores
from .idle import IdleRelease
from .thread_choice import ThreadChoice

# By default cuDNN tries every algorithm at each new size, and the memory pool doubles whenever it grows.
_CUDA_OPTIONS = {"cudnn_conv_algo_search": "HEURISTIC", "arena_extend_strategy": "kSameAsRequested"}
_ERRORS, _FATAL = 3, 4
# Weights of up to this many bytes are worth holding twice.
_SMALL_WEIGHTS = 200 * 2**20


class OnnxEngine:
    def __init__(self, graph: str, path: Path, provider: str = CPU, device: int = 0, lanes: int = 1) -> None:
        # Each half of the VAE runs once a picture and needs gigabytes. A pool would add half as much again.
        is_vae, self._on_cpu = graph.startswith("vae_"), provider == CPU
        open_session = partial(_open_session, path, provider, device, pooled=not (is_vae and self._on_cpu))
        self._session = open_session(cpu_cores())
        self._session_of_few_threads = None
        if lanes > 1 and sum(file.stat().st_size for file in path.parent.iterdir()) <= _SMALL_WEIGHTS:
            # Each caller's own thread works too, and more threads than cores only get in each other's way.
            self._session_of_few_threads = open_session(cpu_cores() - lanes + 1)
        self._choice, self._idle = ThreadChoice(), IdleRelease()
        self._run_options = _emptying(f"gpu:{device}") if is_vae and provider == CUDA else None

    def run(self, inputs: Tensors, outputs: Sequence[str] = OUTPUT) -> Tensors:
        with self._idle.after(partial(self._empty_pools, inputs)):
            if not self._session_of_few_threads:
                results = self._session.run(outputs, inputs, self._run_options)
            else:
                with self._choice.wants_few(inputs["sample"].size) as few:
                    results = (self._session_of_few_threads if few else self._session).run(outputs, inputs)
        return dict(zip(outputs, results, strict=True))

    def _empty_pools(self, inputs: Tensors) -> None:
        """Only the end of a call empties one, so this makes a call that is stopped before it starts."""
        options = _emptying("cpu:0")
        options.terminate, options.log_severity_level = True, _FATAL
        for session in filter(None, [self._session, self._session_of_few_threads] if self._on_cpu else []):
            with suppress(Exception):
                session.run(OUTPUT, inputs, options)


def _emptying(pool: str) -> onnxruntime.RunOptions:
    options = onnxruntime.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", pool)
    return options


def _open_session(path: Path, provider: str, device: int, threads: int, pooled: bool) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _ERRORS
    # Left to itself, ONNX Runtime ignores a container's limit, and pins its threads to cores.
    options.intra_op_num_threads = threads
    # Each graph has its own process and threads. Threads that spin while they wait starve the other graphs.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # Sizes vary from call to call, so a memory plan is seldom used twice.
    options.enable_mem_pattern = False
    options.enable_cpu_mem_arena = options.enable_mem_reuse = pooled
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
