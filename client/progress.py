"""Decides which of a job's progress reports are worth sending to a caller."""

import time
from collections.abc import Mapping
from typing import Any

# Progress that hasn't changed is still sent this often, so that no proxy gives up on the stream.
HEARTBEAT_SECONDS = 1


class ProgressThrottle:
    """Lets through each report that shows a new state, position or step, and a repeated one once a second."""

    def __init__(self) -> None:
        self._last_sent: dict[str, Any] | None = None
        self._sent_at = 0.0

    def should_send(self, progress: Mapping[str, Any]) -> bool:
        # The seconds left differ in nearly every report.
        compared = {key: value for key, value in progress.items() if key != "seconds_left"}
        if compared == self._last_sent and time.monotonic() <= self._sent_at + HEARTBEAT_SECONDS:
            return False
        self._last_sent = compared
        self._sent_at = time.monotonic()
        return True
