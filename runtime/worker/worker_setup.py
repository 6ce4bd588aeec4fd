"""Makes a pipeline's worker, for `ops serve` or for stock Triton."""

import os
import runpy
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import diffusers
import safetensors.torch

from ...hardware.cpus import cpu_cores, max_concurrent_cpu_calls
from ...hardware.gpus import find_gpus
from ...pipeline.engines import TORCH, Engine
from ...pipeline.engines.device import Device, open_device
from ...pipeline.engines.opening import open_engines
from ...pipeline.engines.shared_engines import SharedEngines
from ...pipeline.loras.files import LoraFolder
from ...pipeline.previews import PreviewDecoder
from ...pipeline.sampling.schedulers import make_scheduler, usable_schedulers
from ...pipeline.spec.manifest import Manifest, model_name
from ..monitoring.counters import Counters
from .worker import Worker

# Tests and benchmarks slow, break or time an engine through this. Its value is `FILE:FUNCTION`. That function is given
# a name such as `sd_unet`, the engine and its device, and returns the engine to use.
ENGINE_WRAPPER_VARIABLE = "SDTRITON_ENGINE_WRAPPER"


def open_own_worker(
    manifest: Manifest, version_folder: Path, loras: LoraFolder, shared: SharedEngines, counters: Counters
) -> Worker:
    """The worker for `ops serve`. Its process holds every graph, once for all the pipelines that have it."""
    device = shared.device
    _warm_schedulers(manifest)
    concurrent_calls = 1
    if device.is_cpu and not _uses_torch(manifest):
        concurrent_calls = max_concurrent_cpu_calls()
    engines = _wrapped(manifest, shared.open(manifest, version_folder, concurrent_calls), device)
    threads = _torch_threads(manifest, device)
    return Worker(
        manifest,
        engines,
        device,
        counters,
        may_overlap=concurrent_calls > 1,
        torch_threads=threads,
        lora_folder=loras,
        preview_decoder=_open_preview_decoder(manifest, version_folder, device),
    )


def open_stock_worker(
    manifest: Manifest,
    repository: Path,
    on_gpu: bool,
    counters: Counters,
    open_compiled: Callable[[str, Device], Engine],
) -> Worker:
    """The worker for stock Triton. It calls the compiled graphs' models, and holds only those that PyTorch runs."""
    holds_graphs = bool(manifest.torch_past_profiles) or len(manifest.compiled_graphs) < len(manifest.graphs)
    device = open_device("cuda:0" if on_gpu and holds_graphs else "cpu")
    _warm_schedulers(manifest)
    engines = open_engines(manifest, repository, device, open_compiled=lambda graph: open_compiled(graph, device))
    remote_gpus = 0
    if on_gpu and not holds_graphs:
        # Triton hands each call to whichever GPU is free.
        remote_gpus = max(1, len(find_gpus().devices))
    engines, threads = _wrapped(manifest, engines, device), _torch_threads(manifest, device)
    loras = LoraFolder(repository, manifest.name)
    return Worker(
        manifest,
        engines,
        device,
        counters,
        remote_gpus=remote_gpus,
        torch_threads=threads,
        lora_folder=loras,
        preview_decoder=_open_preview_decoder(manifest, repository, device),
    )


def _open_preview_decoder(manifest: Manifest, folder: Path, device: Device) -> PreviewDecoder | None:
    if not manifest.preview_decoder:
        return None
    weights = safetensors.torch.load(manifest.preview_decoder_file(folder).read_bytes())["weights"]
    return PreviewDecoder(weights, manifest.architecture, device)


def _uses_torch(manifest: Manifest) -> bool:
    return any(record.engine == TORCH for record in manifest.graphs.values())


def _torch_threads(manifest: Manifest, device: Device) -> int:
    if device.is_cpu and _uses_torch(manifest):
        return cpu_cores()
    # A scheduler's arithmetic is tiny, and a pool of threads for it would spin against the other engines' threads.
    return 1


def _warm_schedulers(manifest: Manifest) -> None:
    diffusers.logging.set_verbosity_error()
    for name in usable_schedulers(manifest):
        # One that doesn't suit this model's config fails its own requests, not the server's start.
        with suppress(ValueError, NotImplementedError):
            make_scheduler(name, manifest).set_timesteps(4)


def _wrapped(manifest: Manifest, engines: dict[str, Engine], device: Device) -> dict[str, Engine]:
    if not (named := os.environ.get(ENGINE_WRAPPER_VARIABLE)):
        return engines
    file, _, function = named.rpartition(":")
    wrap = runpy.run_path(file)[function]
    return {graph: wrap(model_name(manifest.name, graph), engine, device) for graph, engine in engines.items()}
