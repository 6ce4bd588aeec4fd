"""What the kernel knows of NVIDIA's cards and driver. Unlike gpus.py, it works when CUDA doesn't."""

import re
from pathlib import Path

from .system_files import read_system_file

_NVIDIA_PCI_VENDOR = "0x10de"


def has_nvidia_card() -> bool:
    """Tells whether an NVIDIA device is on the PCI bus, with or without a driver."""
    vendor_files = Path("/sys/bus/pci/devices").glob("*/vendor")
    return any(read_system_file(path).strip() == _NVIDIA_PCI_VENDOR for path in vendor_files)


def driver_release() -> str | None:
    """Returns the loaded driver's release, such as 580.65.06, or None if the kernel doesn't show it."""
    release = re.search(r"\b\d{3}\.[\d.]+", read_system_file("/proc/driver/nvidia/version"))
    return release[0] if release else None
