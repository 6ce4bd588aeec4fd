"""What `ops query` shows while it waits: one picture's steps, or how many of several are done."""

import sys
from typing import Any

from tqdm import tqdm


class ProgressBar:
    def __init__(self, pictures: int) -> None:
        self._is_single = pictures == 1
        on_terminal = sys.stderr.isatty()
        if self._is_single:
            self._bar = tqdm(bar_format="{desc}", leave=False, disable=not on_terminal)
        else:
            self._bar = tqdm(total=pictures, unit="picture", mininterval=0.1 if on_terminal else 10)

    def show_job(self, progress: dict[str, Any]) -> None:
        if progress["state"] == "refused":
            tqdm.write(f"The server can't take it now; trying again in {progress['retry_after']:.0f} s", sys.stderr)
            return
        where = {
            "queued": f"Queued behind {progress['position']}" if progress["position"] else "Starting",
            "denoising": f"Step {progress['step']} of {progress['steps']}",
        }.get(progress["state"], "Finishing")
        self._bar.set_description_str(f"{where}, about {progress['seconds_left']:.0f} s left")

    def end_job(self) -> None:
        self._bar.close() if self._is_single else self._bar.update()

    def close(self) -> None:
        self._bar.close()
