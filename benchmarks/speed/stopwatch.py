"""An engine wrapper for a served worker: it notes when each call to a denoiser starts and ends."""

import os
import time
from collections.abc import Sequence
from typing import Any

LOG_VARIABLE = "STOPWATCH_LOG"


class Stopwatch:
    def __init__(self, model: str, engine: Any, device: Any) -> None:
        self._engine, self._is_timed = engine, "_unet" in model
        self._log = os.open(os.environ[LOG_VARIABLE], os.O_WRONLY | os.O_APPEND)

    def run(self, inputs: dict[str, Any], outputs: Sequence[str] = ("output",)) -> dict[str, Any]:
        start = time.monotonic()
        results = self._engine.run(inputs, outputs)
        if self._is_timed:
            # The end is written last, so that the writing counts as the graph's time and not as serving's.
            os.write(self._log, f"{start} ".encode())
            os.write(self._log, f"{time.monotonic()}\n".encode())
        return results
