"""Whether a job that found no server should wait for one to come back."""

import math
import time

from ...client import Reason, SdtritonError, ServerConnectionError
from ...client.transport import NotConnectedError

# A server on another machine may be gone for good.
_REMOTE_SECONDS = 60
_RESTART_REASONS = (Reason.INTERRUPTED, Reason.RESTARTING, Reason.STARTING)


class Restarts:
    def __init__(self) -> None:
        # Set while `ops serve` watches the server. It either brings that back, or ends, and the gateway with it.
        self.are_supervised = False
        self._last_seen_at = -math.inf

    def note(self, error: SdtritonError) -> None:
        if is_death(error) or error.reason is Reason.RESTARTING:
            self._last_seen_at = time.monotonic()

    def may_end(self, error: SdtritonError) -> bool:
        """Whether this error is one of a restart, which can be waited out."""
        is_down = isinstance(error, ServerConnectionError) or error.reason in _RESTART_REASONS
        return is_down and (self.are_supervised or time.monotonic() < self._last_seen_at + _REMOTE_SECONDS)


def is_death(error: SdtritonError) -> bool:
    """Whether the server had the job, and lost it."""
    if isinstance(error, ServerConnectionError):
        return not isinstance(error, NotConnectedError)
    return error.reason is Reason.INTERRUPTED
