"""One stream on one GPU, and memory there: all that TensorRT needs of CUDA."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from cuda.bindings import driver

from ...hardware.gpus import CudaError, cuda


class CudaDevice:
    def __init__(self, index: int) -> None:
        cuda("cuInit", 0)
        # The primary context is the one that TensorRT works in.
        self._context = cuda("cuDevicePrimaryCtxRetain", cuda("cuDeviceGet", index))
        self.make_current()
        # The default stream can't be captured.
        self._stream = cuda("cuStreamCreate", int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self.stream = int(self._stream)

    def make_current(self) -> None:
        cuda("cuCtxSetCurrent", self._context)

    def allocate(self, size: int) -> int:
        """The memory is freed with this object."""
        address = cuda("cuMemAlloc", max(size, 1))
        weakref.finalize(self, driver.cuMemFree, address).atexit = False
        return int(address)

    def upload(self, array: np.ndarray, address: int) -> None:
        cuda("cuMemcpyHtoDAsync", address, array.ctypes.data, array.nbytes, self._stream)

    def download(self, address: int, array: np.ndarray) -> None:
        cuda("cuMemcpyDtoHAsync", array.ctypes.data, address, array.nbytes, self._stream)
        self.wait()

    def wait(self) -> None:
        cuda("cuStreamSynchronize", self._stream)

    def capture(self, enqueue: Callable[[], bool]) -> Callable[[], None] | None:
        """Records the work as a CUDA graph, without doing it. Returns what launches it, or None if it can't be one."""
        cuda("cuStreamBeginCapture", self._stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        enqueued = enqueue()
        with suppress(CudaError):
            graph = cuda("cuStreamEndCapture", self._stream)
            try:
                return _launcher(cuda("cuGraphInstantiate", graph, 0), self._stream) if enqueued else None
            finally:
                cuda("cuGraphDestroy", graph)
        return None


def _launcher(executable: Any, stream: Any) -> Callable[[], None]:
    def launch() -> None:
        cuda("cuGraphLaunch", executable, stream)

    weakref.finalize(launch, driver.cuGraphExecDestroy, executable).atexit = False
    return launch
