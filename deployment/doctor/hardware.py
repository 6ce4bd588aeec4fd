"""Judges whether this machine's CPU, memory, GPUs and driver are good enough."""

import os
from collections.abc import Iterator

from ...hardware import cgroups, nvidia
from ...hardware.cpu_model import detect_cpu_model
from ...hardware.gpus import Gpus
from ...pipeline.engines.requirements import OLDEST_GPU
from .check_result import CheckResult

# Exporting and serving SD 1.5 on a CPU takes this many bytes.
_RECOMMENDED_MEMORY = 12e9
# The wheels of the `cuda` extra, and the Docker image, are built for this version.
_REQUIRED_CUDA = 13


def check_cpu() -> CheckResult:
    cpu = detect_cpu_model()
    usable, total = cgroups.usable_cores(), os.cpu_count()
    cores = str(usable)
    if usable != total:
        cores += f" of {total} (limited by the cgroup or affinity)"
    found = f"{cpu.name}, usable cores: {cores}, features: {' '.join(cpu.features) or 'none'}"
    if cpu.architecture == "x86_64" and "avx2" not in cpu.features:
        fix = "without AVX2 graphs are slow on the CPU: pass a VM the host's CPU type"
        return CheckResult("CPU", "warning", found, fix)
    return CheckResult("CPU", "ok", found)


def check_memory() -> CheckResult:
    usable, total = cgroups.usable_memory(), cgroups.physical_memory()
    found = f"{usable / 1e9:.1f} GB"
    if usable != total:
        found += f" of {total / 1e9:.1f} (limited by the cgroup)"
    if usable < _RECOMMENDED_MEMORY:
        fix = "SD 1.5 needs about 12 GB: add memory, or raise the container's limit"
        return CheckResult("Memory", "warning", found, fix)
    return CheckResult("Memory", "ok", found)


def check_gpus(gpus: Gpus) -> Iterator[CheckResult]:
    """Yields a result for each GPU, or a single one that says why there is none."""
    if not gpus.devices:
        yield _explain_no_gpu(gpus.why_none)
    for index, gpu in enumerate(gpus.devices):
        found = f"{gpu.kind}, {gpu.memory / 1e9:.1f} GB"
        if gpu.compute_capability < OLDEST_GPU:
            yield CheckResult(f"GPU {index}", "problem", found, "it is too old: leave it out of CUDA_VISIBLE_DEVICES")
        else:
            yield CheckResult(f"GPU {index}", "ok", found)


def check_driver(cuda_version: tuple[int, int]) -> CheckResult:
    """Judges NVIDIA's driver by the newest CUDA version that it runs."""
    major, minor = cuda_version
    found = f"for CUDA {major}.{minor}"
    if release := nvidia.driver_release():
        found = f"{release}, {found}"
    if major < _REQUIRED_CUDA:
        return CheckResult("Driver", "problem", found, f"install release 580 or later, for CUDA {_REQUIRED_CUDA}")
    return CheckResult("Driver", "ok", found)


def _explain_no_gpu(why_none: str) -> CheckResult:
    if nvidia.has_nvidia_card():
        fix = "install NVIDIA's driver and reboot; in Docker, pass --gpus all; check CUDA_VISIBLE_DEVICES"
        return CheckResult("GPU", "warning", f"an NVIDIA card is fitted, but {why_none}", fix)
    return CheckResult("GPU", "absent", f"none ({why_none}), so `ops export` picks the cpu target")
