"""Checks that pipelines fit in memory together. A worker that ran out would lose the admitted requests."""

from collections.abc import Iterable
from dataclasses import replace

import psutil

from ..client.errors import SdtritonError
from ..client.reporting import Report
from ..hardware import gpus
from ..hardware.cgroups import usable_memory
from ..hardware.errors import HardwareError
from ..pipeline.spec.cpu_memory import MARGIN, with_tile_that_fits
from ..pipeline.spec.sharing import added_bytes, shared_weight_bytes
from .served_models import ServedPipeline

# ONNX Runtime holds some weights twice while it loads them.
_MEMORY_PER_WEIGHT_BYTE = 1.4


def require_gpu_memory(pipelines: Iterable[ServedPipeline]) -> None:
    """Raises HardwareError unless these pipelines, loaded in this order, fit on the smallest GPU: each holds all."""
    manifests = [each.manifest for each in pipelines if each.placement.on_gpu]
    if not manifests:
        return
    needs = list(zip((each.name for each in manifests), added_bytes(manifests, on_gpu=True), strict=True))
    total, memory = sum(need for _, need in needs), min(gpu.memory for gpu in gpus.find_gpus().devices)
    if total > memory:
        parts = " and ".join(f"{name} needs {need / 1e9:.1f} GB" for name, need in needs)
        raise HardwareError(
            f"{parts} on the GPU, which has {memory / 1e9:.1f} GB; export with a smaller --gpu-memory, or serve less"
        )


def fit_host_memory(pipeline: ServedPipeline, warn: Report) -> ServedPipeline:
    """Gives a CPU pipeline smaller VAE tiles if it needs them here, as one that was exported elsewhere may.

    The tiles follow the machine's memory in all, and not what is free, so that a seed keeps its image.
    """
    manifest = pipeline.manifest
    if pipeline.placement.on_gpu:
        return pipeline
    weights, memory = manifest.weight_file_bytes, usable_memory()
    if manifest.target != "cpu" and manifest.precision != "fp32":
        # A CPU computes in fp32.
        weights *= 2
    limits = with_tile_that_fits(manifest.architecture, manifest.limits, weights, int(memory * (1 - MARGIN)))
    if limits != manifest.limits:
        warn(f"To fit in {memory / 1e9:.1f} GB, {manifest.name} tiles a picture with a side over {limits.vae_tile} px.")
    return replace(pipeline, limits=limits)


def require_host_memory(
    pipeline: ServedPipeline, served: Iterable[ServedPipeline], running: list[psutil.Process]
) -> None:
    """Raises unless there is memory to load this pipeline beside those that are served by the running processes."""
    manifest = pipeline.manifest
    needed = 0.0
    if not pipeline.placement.on_gpu:
        beside = [each.manifest for each in served if each.placement.devices == pipeline.placement.devices]
        shared = shared_weight_bytes(manifest, beside, on_gpu=False)
        needed = _MEMORY_PER_WEIGHT_BYTE * (manifest.weight_file_bytes - shared)
    elif manifest.memory:
        needed = manifest.memory.host_bytes
    used = sum(process.memory_info().rss for process in running)
    free = min(psutil.virtual_memory().available, usable_memory() - used)
    if free < needed:
        raise SdtritonError(f"it needs {needed / 1e9:.1f} GB of memory, and {max(0, free) / 1e9:.1f} GB are free")
