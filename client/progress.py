"""What a stream says of a job's progress, and which of its reports are worth sending."""

import time
from collections.abc import Mapping
from typing import Any

from .result import Preview
from .schemas import JobProgress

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


def progress_at(preview: Preview, job_id: str, seconds_left: float) -> JobProgress:
    """A preview is sent with the progress at its own step, which the job may have left behind."""
    return JobProgress(
        job_id=job_id, state="denoising", position=0, step=preview.step, steps=preview.steps, seconds_left=seconds_left
    )
