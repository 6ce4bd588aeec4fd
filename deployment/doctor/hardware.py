"""The machine: its CPU, memory, GPUs and driver."""

import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path

from ...hardware import cgroups
from ...hardware.gpus import Gpus
from ...pipeline.engines.requirements import OLDEST_GPU
from .check_result import Finding

_FEATURES = ("avx2", "fma", "avx512f", "avx512_vnni", "avx512_bf16", "amx_bf16", "asimd", "asimdhp", "sve", "bf16")
# What SD 1.5's export and server take on a CPU.
_AMPLE_MEMORY = 12e9
# Of the wheels that the `cuda` extra installs, and of the image.
_CUDA_NEEDED = 13
_NVIDIA_VENDOR = "0x10de"


def check_cpu() -> Finding:
    cpuinfo = _read("/proc/cpuinfo")
    words = set(cpuinfo.split())
    model = re.search(r"^model name\s*: (.+)", cpuinfo, re.MULTILINE)
    cores, total = cgroups.usable_cores(), os.cpu_count()
    limit = "" if cores == total else f" of {total} (limited by the cgroup or affinity)"
    features = " ".join(feature for feature in _FEATURES if feature in words)
    found = f"{model[1] if model else platform.machine()}, usable cores: {cores}{limit}, features: {features or 'none'}"
    if platform.machine() == "x86_64" and "avx2" not in words:
        return Finding(
            "CPU", "warning", found, "without AVX2 graphs are slow on the CPU: pass a VM the host's CPU type"
        )
    return Finding("CPU", "ok", found)


def check_memory() -> Finding:
    usable, total = cgroups.usable_memory(), cgroups.physical_memory()
    found = f"{usable / 1e9:.1f} GB" + ("" if usable == total else f" of {total / 1e9:.1f} (limited by the cgroup)")
    if usable < _AMPLE_MEMORY:
        return Finding(
            "Memory", "warning", found, "SD 1.5 needs about 12 GB: add memory, or raise the container's limit"
        )
    return Finding("Memory", "ok", found)


def check_gpus(gpus: Gpus) -> Iterator[Finding]:
    if not gpus.devices:
        if _has_nvidia_card():
            cure = "install NVIDIA's driver and reboot; in Docker, pass --gpus all; check CUDA_VISIBLE_DEVICES"
            yield Finding("GPU", "warning", f"an NVIDIA card is fitted, but {gpus.why_none}", cure)
        else:
            yield Finding("GPU", "absent", f"none ({gpus.why_none}), so `ops export` picks the cpu target")
    for index, gpu in enumerate(gpus.devices):
        found = f"{gpu.kind}, {gpu.memory / 1e9:.1f} GB"
        if gpu.compute_capability < OLDEST_GPU:
            yield Finding(f"GPU {index}", "problem", found, "it is too old: leave it out of CUDA_VISIBLE_DEVICES")
        else:
            yield Finding(f"GPU {index}", "ok", found)
    if gpus.cuda_version:
        release = re.search(r"\b\d{3}\.[\d.]+", _read("/proc/driver/nvidia/version"))
        found = "{}for CUDA {}.{}".format(f"{release[0]}, " if release else "", *gpus.cuda_version)
        if gpus.cuda_version[0] < _CUDA_NEEDED:
            yield Finding("Driver", "problem", found, f"install release 580 or later, for CUDA {_CUDA_NEEDED}")
        else:
            yield Finding("Driver", "ok", found)


def _has_nvidia_card() -> bool:
    return any(_read(path).strip() == _NVIDIA_VENDOR for path in Path("/sys/bus/pci/devices").glob("*/vendor"))


def _read(path: str | Path) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""
