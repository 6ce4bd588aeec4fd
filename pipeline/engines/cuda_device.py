"""One NVIDIA GPU, with the one stream that PyTorch, TensorRT and ONNX Runtime all queue their work on."""

import logging
import weakref
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ...client.errors import ServerError
from .device import Device, Timer

_log = logging.getLogger(__name__)


class CudaTimer(Timer):
    def __init__(self, stream: "torch.cuda.Stream") -> None:
        self._stream = stream
        # A blocking event sleeps while it waits. The usual kind would keep a core spinning.
        self._first, self._last = (torch.cuda.Event(enable_timing=True, blocking=True) for _ in range(2))
        self._first.record(stream)

    def stop(self) -> None:
        self._last.record(self._stream)

    def wait(self) -> float:
        self._last.synchronize()
        return self._first.elapsed_time(self._last) / 1000


class CudaDevice(Device):
    # One keeps the GPU fed. More would only make a cancel or an urgent request wait.
    calls_ahead = 1

    def __init__(self, name: str) -> None:
        if not torch.cuda.is_available():
            raise ServerError(f"PyTorch {torch.__version__} can't use a GPU here; `ops doctor` looks for the cause")
        super().__init__(f"cuda:{torch.device(name).index or 0}")
        # The default stream can't be captured, and ONNX Runtime takes its handle for none.
        self._stream = torch.cuda.Stream(self.torch_device)
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()
        self.activate()

    @property
    def stream(self) -> int:
        return self._stream.cuda_stream

    def activate(self) -> None:
        torch.cuda.set_device(self.torch_device)
        torch.cuda.set_stream(self._stream)

    def upload(self, values: np.ndarray | Tensor) -> Tensor:
        # A copy from memory that isn't pinned may wait. PyTorch keeps this block until the stream has passed the copy.
        return super().upload(torch.as_tensor(values).contiguous().pin_memory())

    def synchronize(self) -> None:
        self._stream.synchronize()

    def start_timer(self) -> Timer:
        return CudaTimer(self._stream)

    def capture(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        # The graphs never run at once and keep no result there, so they share a pool. It lasts while one of them does.
        other = next(iter(self._graphs), None)
        graph = torch.cuda.CUDAGraph()
        try:
            # Not `torch.cuda.graph`, which waits for the GPU first. The default mode fails on other threads' calls.
            graph.capture_begin(pool=other.pool() if other else None, capture_error_mode="thread_local")
            try:
                enqueue()
            finally:
                graph.capture_end()
        except Exception as error:
            _log.warning("A CUDA graph could not be captured, so this shape runs without one: %s", error)
            return enqueue
        self._graphs.add(graph)
        return graph.replay

    def release_memory(self) -> None:
        torch.cuda.empty_cache()

    def has_faulted(self) -> bool:
        try:
            self.synchronize()
        except RuntimeError:
            return True
        return False
