"""Rejects most of a flood in the gateway, where that costs a fraction of what it does in Triton."""

import time
from collections import defaultdict, deque

from ...client import UnavailableError
from ..store.keys import DEFAULT_API_KEY, ApiKey

# A key is flooding while this many of its requests have been rejected within a second.
_FLOOD_REJECTIONS = 10
# Triton's rejection then stands for the key's next requests too, for this long. Its queue holds far more.
_HOLD_SECONDS = 0.25


class FloodGuard:
    """Without it, one key's rejections could take the cores that the others' photos and steps need."""

    def __init__(self) -> None:
        # Both by the key's id.
        self._rejected_at: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_FLOOD_REJECTIONS))
        self._holds: dict[str, tuple[float, UnavailableError]] = {}

    def record(self, key: ApiKey, rejection: UnavailableError) -> None:
        """Call it when Triton has rejected one of the key's requests for overload."""
        now, times = time.monotonic(), self._rejected_at[key.id]
        times.append(now)
        # The default key may stand for many callers, so each of its requests is judged by itself.
        if key is not DEFAULT_API_KEY and len(times) == _FLOOD_REJECTIONS and times[0] > now - 1:
            self._holds[key.id] = now + _HOLD_SECONDS, _copy(rejection)

    def check(self, key: ApiKey) -> None:
        """Raises the rejection that stands for this key's requests, if one does."""
        until, rejection = self._holds.get(key.id, (0, None))
        if rejection and time.monotonic() < until:
            self._rejected_at[key.id].append(time.monotonic())
            raise _copy(rejection)


def _copy(error: UnavailableError) -> UnavailableError:
    """The original's traceback would keep its request's photos in memory."""
    return UnavailableError(str(error), error.reason, error.retry_after)
