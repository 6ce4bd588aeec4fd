"""An engine wrapper for a served worker: it notes when each call to a denoiser starts and ends."""

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

LOG_VARIABLE = "STOPWATCH_LOG"
# While the log has a twin with this ending, each graph gives its last results again, and does no work.
# It first sleeps for any seconds that the twin holds.
STAND_IN_SUFFIX = ".stand-in"


class Stopwatch:
    def __init__(self, model: str, engine: Any, device: Any) -> None:
        self._engine, self._is_timed = engine, "_unet" in model
        self._log = os.open(os.environ[LOG_VARIABLE], os.O_WRONLY | os.O_APPEND)
        self._stand_in = Path(os.environ[LOG_VARIABLE] + STAND_IN_SUFFIX)
        self._last_results: dict[tuple, dict[str, Any]] = {}

    def run(self, inputs: dict[str, Any], outputs: Sequence[str] = ("output",)) -> dict[str, Any]:
        start = time.monotonic()
        key = (*(tuple(tensor.shape) for tensor in inputs.values()), *outputs)
        if key in self._last_results and self._stand_in.exists():
            if seconds := self._stand_in.read_text():
                time.sleep(float(seconds))
        else:
            self._last_results[key] = self._engine.run(inputs, outputs)
        if self._is_timed:
            # The end is written last, so that the writing counts as the graph's time and not as serving's.
            os.write(self._log, f"{start} ".encode())
            os.write(self._log, f"{time.monotonic()}\n".encode())
        return self._last_results[key]
