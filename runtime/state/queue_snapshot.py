"""The head of a device's queue, as a worker reads it before every call."""

import threading
from pathlib import Path

from ..scheduling.queued_request import QueuedRequest
from .database import SharedState
from .device_queue import DeviceQueue


class QueueSnapshot:
    """It is read again only when the ledger has changed. Threads share it, so one can do that for the others."""

    def __init__(self, run_folder: Path, device: str, pipeline: str, length: int) -> None:
        self._queue = DeviceQueue(SharedState(run_folder, one_connection=True), device, pipeline)
        self._length, self._lock = length, threading.Lock()

    def read(self) -> tuple[list[QueuedRequest], float]:
        """The tickets, and the pace."""
        with self._lock:
            if self._queue.ledger.has_changed():
                self._latest = self._queue.next_for_workers(self._length), self._queue.pace.safe
            return self._latest
