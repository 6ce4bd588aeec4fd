"""One NVIDIA GPU, with the one stream that PyTorch, TensorRT and ONNX Runtime all queue their work on."""

import logging
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from ...client.errors import ServerError
from . import is_out_of_memory
from .device import Device, Timer

_log = logging.getLogger(__name__)


class CudaTimer(Timer):
    """Times work on a stream with CUDA events, so that the host need not wait for it."""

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
    """A GPU. Work on it is only queued, and a method waits only where `Device` says so."""

    # One keeps the GPU fed. More would only make a cancel or an urgent request wait.
    calls_ahead = 1

    def __init__(self, name: str) -> None:
        if not torch.cuda.is_available():
            raise ServerError(f"PyTorch {torch.__version__} can't use a GPU here; `ops doctor` looks for the cause")
        super().__init__(f"cuda:{torch.device(name).index or 0}")
        # Not the default stream: TensorRT waits for the GPU on it, and ONNX Runtime takes its handle for none.
        self._stream = torch.cuda.Stream(self.torch_device)
        # Nothing runs on this one. A capture on the other would swallow what other threads put there meanwhile: an
        # upload, or the event that PyTorch records when an image's pinned memory is freed. And the end of any graph
        # frees cuBLAS's workspace for its stream, which the other graphs may go on using only if it is in their pool.
        self._capture_stream = torch.cuda.Stream(self.torch_device)
        self._is_capturing = False
        self._is_loading = False
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()
        self.activate()

    @property
    def stream(self) -> int:
        if self._is_capturing:
            return self._capture_stream.cuda_stream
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

    @contextmanager
    def loading(self) -> Iterator[None]:
        # A library that loads may wait for the whole GPU, or ask for `stream`. Neither may happen during a capture.
        with self.exclusively():
            self._is_loading = True
        try:
            yield
        finally:
            self._is_loading = False

    def capture(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        if self._is_loading:
            return self._capture_later(enqueue)
        for is_last_try in (False, True):
            try:
                return self._record(enqueue).replay
            except Exception as error:
                if is_last_try or not is_out_of_memory(error):
                    _log.warning("A CUDA graph could not be captured, so this shape runs without one: %s", error)
                    break
            # A capture can't use the memory that PyTorch has cached, and PyTorch can't give that back during one.
            torch.cuda.empty_cache()
        return enqueue

    def _capture_later(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        """Returns a function that queues the work as it is, and captures it once nothing is loading."""
        replay = None

        def launch() -> None:
            nonlocal replay
            if not (replay or self._is_loading):
                replay = self.capture(enqueue)
            (replay or enqueue)()

        return launch

    def _record(self, enqueue: Callable[[], None]) -> "torch.cuda.CUDAGraph":
        """Captures the work as a CUDA graph."""
        # The graphs never run at once and keep no result there, so they share a pool. It lasts while one of them does.
        other = next(iter(self._graphs), None)
        graph = torch.cuda.CUDAGraph()
        # Not `torch.cuda.graph`, which waits for the GPU first. The default mode fails on other threads' calls.
        with torch.cuda.stream(self._capture_stream):
            graph.capture_begin(pool=other.pool() if other else None, capture_error_mode="thread_local")
            self._is_capturing = True
            try:
                enqueue()
            finally:
                self._is_capturing = False
                graph.capture_end()
        self._graphs.add(graph)
        return graph

    def release_memory(self) -> None:
        # Not while another thread captures.
        with self.exclusively():
            torch.cuda.empty_cache()

    def has_faulted(self) -> bool:
        try:
            self.synchronize()
        except RuntimeError:
            return True
        return False
