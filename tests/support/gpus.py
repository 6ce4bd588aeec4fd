"""Stands in for the driver's list of GPUs, for tests of what is decided from that list."""

from sdtriton.hardware import gpus
from sdtriton.hardware.gpus import Gpu, Gpus

L4 = Gpu("NVIDIA L4", (8, 9), 24 * 10**9)
T4 = Gpu("Tesla T4", (7, 5), 16 * 10**9)
P4 = Gpu("Tesla P4", (6, 1), 8 * 10**9)


def pretend_gpus(monkeypatch, *devices, cuda_version=(13, 0), used=0):
    monkeypatch.setattr(gpus, "find_gpus", lambda: Gpus(devices, cuda_version))
    monkeypatch.setattr(gpus, "free_memory", lambda index: devices[index].memory - used)
    monkeypatch.setattr(gpus, "torch_has_cuda", lambda: True)
