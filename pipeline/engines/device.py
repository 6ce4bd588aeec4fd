"""Where a pipeline's tensors live and its graphs run."""

import time
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor


class Timer:
    """Times the work that a device is given between this timer's creation and `stop`."""

    def __init__(self) -> None:
        self._start = time.monotonic()

    def stop(self) -> None:
        self._seconds = time.monotonic() - self._start

    def wait(self) -> float:
        """Returns the work's seconds, once the device has ended it."""
        return self._seconds


class Device:
    """The interface of a device, and its implementation for the CPU, which finishes each piece of work at once."""

    # How many calls the host may queue behind the one that the device is working on.
    calls_ahead = 0

    def __init__(self, name: str = "cpu") -> None:
        self.torch_device = torch.device(name)
        self.is_cpu = self.torch_device.type == "cpu"
        self._scratch = torch.empty(0, dtype=torch.uint8)

    @property
    def stream(self) -> int:
        """The handle of the CUDA stream that all of its work is queued on."""
        return 0

    def activate(self) -> None:
        """Each thread calls this before it uses the device."""

    def upload(self, values: np.ndarray | Tensor) -> Tensor:
        """Copies values to the device, without waiting for it."""
        return torch.as_tensor(values).to(self.torch_device, non_blocking=True)

    def download(self, tensor: Tensor) -> Tensor:
        """Copies a tensor to the host without waiting, so read the copy only once the queued work has finished."""
        return tensor.to("cpu", non_blocking=True)

    def synchronize(self) -> None:
        """Waits until the work queued so far has ended."""

    def start_timer(self) -> Timer:
        return Timer()

    def scratch(self, size: int) -> Tensor:
        """Returns working memory that all engines share, as they never run at once. Ask for the largest first."""
        if size > len(self._scratch):
            self._scratch = torch.empty(size, dtype=torch.uint8, device=self.torch_device)
        return self._scratch

    def capture(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        """Records the work, without doing it. Returns the quickest way to queue it, which on a GPU is a CUDA graph."""
        return enqueue

    def release_memory(self) -> None:
        """Gives back memory that is only cached. Call it after a call ran out of memory."""

    def has_faulted(self) -> bool:
        """Whether this process can't use the device any more, as after an illegal memory access on a GPU."""
        return False


def open_device(name: str) -> Device:
    """Opens a device by PyTorch's name for it, such as `cpu` or `cuda:1`, and activates it for this thread."""
    if torch.device(name).type != "cuda":
        return Device(name)
    from .cuda_device import CudaDevice

    return CudaDevice(name)
