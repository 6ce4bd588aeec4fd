"""Decides whether a job that found no server should wait for one to come back."""

import math
import time

from ...client import Reason, SdtritonError, ServerConnectionError
from ...client.transport import is_interruption

# How long to wait for a server on another machine, which may be gone for good.
_REMOTE_SECONDS = 60
_RESTART_REASONS = (Reason.INTERRUPTED, Reason.RESTARTING, Reason.STARTING)


class RestartTracker:
    """Remembers when a replica last showed signs of a restart."""

    def __init__(self) -> None:
        # True while `ops serve` watches the server. It either brings the server back, or exits with the gateway.
        self.are_supervised = False
        self._last_seen_at = -math.inf

    def record(self, error: SdtritonError) -> None:
        if is_interruption(error) or error.reason is Reason.RESTARTING:
            self._last_seen_at = time.monotonic()

    def should_wait_after(self, error: SdtritonError) -> bool:
        """Returns whether the error comes from a restart that can be expected to end."""
        is_down = isinstance(error, ServerConnectionError) or error.reason in _RESTART_REASONS
        return is_down and (self.are_supervised or time.monotonic() < self._last_seen_at + _REMOTE_SECONDS)
