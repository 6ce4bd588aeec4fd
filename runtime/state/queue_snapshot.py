"""The head of a device's queue, which a worker reads before every call."""

import threading
from pathlib import Path

from ..scheduling.queued_request import QueuedRequest
from .device_queue import DeviceQueue
from .shared_state import SharedState


class QueueSnapshot:
    """It is read again only when the shared state has changed. Threads share it, so one can do that for the others."""

    def __init__(self, run_folder: Path, device: str, pipeline: str, length: int) -> None:
        self._queue = DeviceQueue(SharedState(run_folder, one_connection=True), device, pipeline)
        self._length = length
        self._lock = threading.Lock()

    def read(self) -> tuple[list[QueuedRequest], float]:
        """Returns the first requests that are with a worker, and the device's safe slowdown."""
        with self._lock:
            if self._queue.state.has_changed():
                self._latest = self._queue.next_for_workers(self._length), self._queue.service_rate.safe_slowdown
            return self._latest
