"""Logs the failures of work that is repeated all the time, without flooding the log."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ..store.errors import StoreError

_REPEAT_SECONDS = 60

_log = logging.getLogger("sdtriton")


class OutageLog:
    """Logs the first failure, one a minute after that, and the recovery."""

    def __init__(self, work: str) -> None:
        """`work` starts a sentence, as in "Reading the keys"."""
        self._work = work
        self._logged_at = -math.inf
        self.failed_at = -math.inf

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Swallows the block's error."""
        try:
            yield
        except Exception as error:
            self.failed_at = time.monotonic()
            if self.failed_at > self._logged_at + _REPEAT_SECONDS:
                self._logged_at = self.failed_at
                traceback = None if isinstance(error, StoreError) else error
                _log.error("%s failed, and will be tried again: %s", self._work, error, exc_info=traceback)
        else:
            if self._logged_at > -math.inf:
                self._logged_at = -math.inf
                _log.info("%s works again", self._work)
