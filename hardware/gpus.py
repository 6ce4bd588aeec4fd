"""Which NVIDIA GPUs this process may use. It asks the driver, so it is quick, and takes no GPU memory."""

import importlib.util
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..client.errors import SdtritonError


class CudaError(SdtritonError):
    """The CUDA driver refused a call."""


@dataclass(frozen=True)
class Gpu:
    """One card. Its memory is in bytes."""

    name: str
    compute_capability: tuple[int, int]
    memory: int

    @property
    def kind(self) -> str:
        """Its name and compute capability. A TensorRT plan runs only on the kind of GPU that built it."""
        return "{} (compute capability {}.{})".format(self.name, *self.compute_capability)


@dataclass(frozen=True)
class Gpus:
    """What the driver reports. With no devices, `why_none` has the reason."""

    devices: tuple[Gpu, ...] = ()
    # The newest CUDA that the driver runs.
    cuda_version: tuple[int, int] | None = None
    why_none: str = ""


def cuda(function: str, *arguments: Any) -> Any:
    """Calls the driver, and returns the call's one result, if it has any."""
    from cuda.bindings import driver

    status, *results = getattr(driver, function)(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise CudaError(f"{function} failed with {status.name}")
    return results[0] if results else None


def find_gpus() -> Gpus:
    try:
        version = cuda("cuDriverGetVersion")
    except (ImportError, RuntimeError, CudaError):
        return Gpus(why_none="no NVIDIA driver is installed")
    cuda_version = version // 1000, version % 1000 // 10
    try:
        cuda("cuInit", 0)
        devices = tuple(_describe(cuda("cuDeviceGet", index)) for index in range(cuda("cuDeviceGetCount")))
    except CudaError as error:
        why_none = str(error)
        if "CUDA_VISIBLE_DEVICES" in os.environ:
            why_none += f", CUDA_VISIBLE_DEVICES is {os.environ['CUDA_VISIBLE_DEVICES']!r}"
        return Gpus((), cuda_version, why_none)
    if not devices:
        return Gpus((), cuda_version, "the NVIDIA driver lists none")
    return Gpus(devices, cuda_version)


def free_memory(index: int) -> int:
    """Returns a GPU's free bytes. The driver tells that only to a context, so this makes one for a moment."""
    device = cuda("cuDeviceGet", index)
    cuda("cuCtxPushCurrent", cuda("cuDevicePrimaryCtxRetain", device))
    try:
        return cuda("cuMemGetInfo")
    finally:
        cuda("cuCtxPopCurrent")
        cuda("cuDevicePrimaryCtxRelease", device)


def torch_has_cuda() -> bool:
    """Whether PyTorch is built for CUDA. It looks at its files, since importing it takes seconds."""
    spec = importlib.util.find_spec("torch")
    return bool(spec and spec.origin and Path(spec.origin).with_name("lib").joinpath("libtorch_cuda.so").exists())


def _describe(device: Any) -> Gpu:
    from cuda.bindings.driver import CUdevice_attribute as Attribute

    return Gpu(
        name=cuda("cuDeviceGetName", 256, device).partition(b"\0")[0].decode(errors="replace"),
        compute_capability=(
            cuda("cuDeviceGetAttribute", Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device),
            cuda("cuDeviceGetAttribute", Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device),
        ),
        memory=cuda("cuDeviceTotalMem", device),
    )
