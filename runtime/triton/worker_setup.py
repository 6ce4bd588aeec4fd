"""Makes the worker that a `denoise` model's config asks for."""

import os
import runpy
from contextlib import suppress
from pathlib import Path

import diffusers
import torch

from ...client.fields import SCHEDULERS
from ...hardware.cpus import cpu_cores, max_concurrent_cpu_calls
from ...hardware.gpus import find_gpus
from ...pipeline.engines import TORCH, Engine
from ...pipeline.engines.device import Device, open_device
from ...pipeline.engines.opening import open_engines
from ...pipeline.sampling.schedulers import make_scheduler
from ...pipeline.spec.manifest import Manifest, model_name
from ..monitoring.counters import Counters
from ..worker.worker import Worker
from .bls_engine import BlsEngine

# Tests and benchmarks slow, break or time an engine through this. Its value is `FILE:FUNCTION`. That function is given
# a name such as `sd_unet`, the engine and its device, and returns the engine to use.
ENGINE_WRAPPER_VARIABLE = "SDTRITON_ENGINE_WRAPPER"


def open_own_worker(manifest: Manifest, repository: Path, device_name: str, counters: Counters) -> Worker:
    """The worker for `ops serve`, which holds every graph itself."""
    device = open_device(device_name)
    _set_up_libraries(manifest, device)
    concurrent_calls = 1
    if device.is_cpu and not _uses_torch(manifest):
        concurrent_calls = max_concurrent_cpu_calls()
    engines = open_engines(manifest, repository, device, concurrent_calls)
    return Worker(manifest, _wrapped(manifest, engines, device), device, counters, may_overlap=concurrent_calls > 1)


def open_stock_worker(manifest: Manifest, repository: Path, on_gpu: bool, counters: Counters) -> Worker:
    """The worker for stock Triton. It calls the compiled graphs' models, and holds only those that PyTorch runs."""
    holds_graphs = bool(manifest.torch_past_profiles) or len(manifest.compiled_graphs) < len(manifest.graphs)
    device = open_device("cuda:0" if on_gpu and holds_graphs else "cpu")
    _set_up_libraries(manifest, device)
    engines = open_engines(
        manifest, repository, device, open_compiled=lambda graph: BlsEngine(model_name(manifest.name, graph), device)
    )
    remote_gpus = 0
    if on_gpu and not holds_graphs:
        # Triton hands each call to whichever GPU is free.
        remote_gpus = max(1, len(find_gpus().devices))
    return Worker(manifest, _wrapped(manifest, engines, device), device, counters, remote_gpus=remote_gpus)


def _uses_torch(manifest: Manifest) -> bool:
    return any(record.engine == TORCH for record in manifest.graphs.values())


def _set_up_libraries(manifest: Manifest, device: Device) -> None:
    # A scheduler's arithmetic is tiny, and a pool of threads for it would spin against the other engines' threads.
    torch.set_num_threads(cpu_cores() if device.is_cpu and _uses_torch(manifest) else 1)
    diffusers.logging.set_verbosity_error()
    for name in SCHEDULERS:
        # One that doesn't suit this model's config fails its own requests, not the server's start.
        with suppress(ValueError, NotImplementedError):
            make_scheduler(name, manifest).set_timesteps(4)


def _wrapped(manifest: Manifest, engines: dict[str, Engine], device: Device) -> dict[str, Engine]:
    if not (named := os.environ.get(ENGINE_WRAPPER_VARIABLE)):
        return engines
    file, _, function = named.rpartition(":")
    wrap = runpy.run_path(file)[function]
    return {graph: wrap(model_name(manifest.name, graph), engine, device) for graph, engine in engines.items()}
