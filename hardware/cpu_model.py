"""Detects the CPU's model, and which of the instruction sets that speed up inference it has."""

import platform
import re
from dataclasses import dataclass

from .system_files import read_system_file

# The names are those in /proc/cpuinfo: first x86's, then Arm's.
_FEATURES = ("avx2", "fma", "avx512f", "avx512_vnni", "avx512_bf16", "amx_bf16", "asimd", "asimdhp", "sve", "bf16")


@dataclass(frozen=True)
class CpuModel:
    """The kind of CPU that this machine has."""

    name: str
    # Such as x86_64 or aarch64.
    architecture: str
    features: tuple[str, ...]


def detect_cpu_model() -> CpuModel:
    """Reads /proc/cpuinfo. If that names no model, the architecture stands in for the name."""
    cpuinfo = read_system_file("/proc/cpuinfo")
    architecture = platform.machine()
    name = architecture
    if model_line := re.search(r"^model name\s*: (.+)", cpuinfo, re.MULTILINE):
        name = model_line[1]
    words = set(cpuinfo.split())
    return CpuModel(name, architecture, tuple(feature for feature in _FEATURES if feature in words))
