"""Keeps a gateway's keys and usage in step with the store."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ..log.outages import OutageLog
from ..store.keys import REFRESH_SECONDS
from ..store.store import Store
from .cache import KeyCache
from .meter import UsageMeter

_LAST_SAVE_SECONDS = 5


@contextmanager
def syncing(store: Store, keys: KeyCache, meter: UsageMeter) -> Iterator[None]:
    """Syncs on a thread while the block lasts, and saves the last usage when it ends."""
    stopping = threading.Event()
    reading, saving = OutageLog("Reading the keys"), OutageLog("Saving the usage")

    def keep_syncing() -> None:
        is_last = False
        while not is_last:
            is_last = stopping.wait(REFRESH_SECONDS)
            with reading.attempt():
                keys.refresh()
            with saving.attempt():
                meter.sync(store.usage)

    meter.sync(store.usage)
    thread = threading.Thread(target=keep_syncing, name="keys", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopping.set()
        thread.join(_LAST_SAVE_SECONDS)
