"""Gives a graph's working memory back once it falls idle. Taking it anew for every call would cost a tenth more."""

import ctypes
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

# A shorter call can't have touched much memory.
_LONG_CALL_SECONDS = 0.1
_IDLE_SECONDS = 0.3


class IdleRelease:
    """Calls a function that frees memory, once a short time has passed with no call to the graph."""

    def __init__(self) -> None:
        self._timer: threading.Timer | None = None

    @contextmanager
    def after(self, release: Callable[[], None]) -> Iterator[None]:
        """Goes around each call to the graph. `release` runs if no other call follows soon."""
        if waiting := self._timer:
            waiting.cancel()
        start = time.monotonic()
        try:
            yield
        finally:
            if waiting or time.monotonic() - start > _LONG_CALL_SECONDS:
                self._timer = timer = threading.Timer(_IDLE_SECONDS, self._release, [release])
                # Python must wait for it: a library that is called while Python shuts down aborts the process.
                timer.daemon = False
                timer.start()

    def _release(self, release: Callable[[], None]) -> None:
        self._timer = None
        release()
        with suppress(AttributeError):  # Only glibc has it.
            ctypes.CDLL(None).malloc_trim(0)
