"""Where a pipeline's tensors live and its graphs run."""

import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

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
        self._in_use, self._next_in_line = threading.Lock(), threading.Lock()
        self._thread_using: int | None = None
        self._shared_buffers = weakref.WeakValueDictionary[tuple[str, int, torch.dtype], Tensor]()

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

    @contextmanager
    def exclusively(self) -> Iterator[None]:
        """Goes around a call to an engine, if several threads share the device. They take turns. It may be nested."""
        if self._thread_using == threading.get_ident():
            yield
            return
        # With one lock, a thread that calls again at once could keep the others out for good.
        with self._next_in_line:
            self._in_use.acquire()
        self._thread_using = threading.get_ident()
        try:
            yield
        finally:
            self._thread_using = None
            self._in_use.release()

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Goes around the opening of engines, if other threads may be running theirs."""
        yield

    def scratch(self, size: int) -> Tensor:
        """Returns working memory that all engines share, as they never run at once. Ask for the largest first.

        A larger size gets a new buffer. Earlier engines keep the old one, whose address is in their CUDA graphs.
        """
        if size > len(self._scratch):
            self._scratch = torch.empty(size, dtype=torch.uint8, device=self.torch_device)
        return self._scratch

    def drop_unused_scratch(self) -> None:
        """Frees the scratch buffer, unless an engine still has it."""
        buffer = weakref.ref(self._scratch)
        self._scratch = torch.empty(0, dtype=torch.uint8)
        if (still_used := buffer()) is not None:
            self._scratch = still_used

    def shared_buffer(self, name: str, length: int, dtype: torch.dtype) -> Tensor:
        """Returns a flat buffer, the same to all who ask for it. LoRA inputs are too large to hold for each graph."""
        buffer = self._shared_buffers.get((name, length, dtype))
        if buffer is None:
            buffer = torch.empty(length, dtype=dtype, device=self.torch_device)
            self._shared_buffers[name, length, dtype] = buffer
        return buffer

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
