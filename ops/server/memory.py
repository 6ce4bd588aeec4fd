"""Whether pipelines fit beside each other. A worker that ran out would take the accepted requests with it."""

from collections.abc import Iterable

import psutil

from ...client.errors import SdtritonError
from ...export.target import HardwareError
from ...hardware import gpus
from ...hardware.cgroups import usable_memory
from ...pipeline.spec.manifest import Manifest
from .served_models import Served

# ONNX Runtime holds some weights twice while it loads them.
_MEMORY_A_WEIGHT = 1.4


def require_gpu_memory(pipelines: Iterable[Served]) -> None:
    """Each GPU holds all of them."""
    needs = [(each.manifest.name, _gpu_bytes(each.manifest)) for each in pipelines if each.placement.on_gpu]
    if not needs:
        return
    total, memory = sum(need for _, need in needs), min(gpu.memory for gpu in gpus.find_gpus().devices)
    if total > memory:
        parts = " and ".join(f"{name} needs {need / 1e9:.1f} GB" for name, need in needs)
        raise HardwareError(
            f"{parts} on the GPU, which has {memory / 1e9:.1f} GB; export with a smaller --gpu-memory, or serve less"
        )


def require_host_memory(pipeline: Served, running: list[psutil.Process]) -> None:
    """For one that is loaded into a running server."""
    manifest = pipeline.manifest
    if pipeline.placement.on_gpu:
        needed = manifest.memory.host_bytes if manifest.memory else 0.0
    else:
        stored = [*manifest.graphs.values(), *([] if manifest.compiled_graphs else manifest.weights.values())]
        needed = _MEMORY_A_WEIGHT * sum(file["size"] for each in stored for file in each.files.values())  # type: ignore[attr-defined]
    used = sum(process.memory_info().rss for process in running)
    free = min(psutil.virtual_memory().available, usable_memory() - used)
    if free < needed:
        raise SdtritonError(f"it needs {needed / 1e9:.1f} GB of memory, and {max(0, free) / 1e9:.1f} GB are free")


def _gpu_bytes(manifest: Manifest) -> int:
    if manifest.memory:
        return manifest.memory.gpu_bytes
    # With no memory plan, the least that it can take: the plans, and the scratch memory that they share.
    plans = manifest.plans.values()
    return sum(plan.size for plan in plans) + max((max(plan.scratch_sizes) for plan in plans), default=0)
