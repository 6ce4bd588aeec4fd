"""Shows the progress of `ops query` on standard error."""

import sys
from typing import Any

from tqdm import tqdm


class ProgressBar:
    """Shows the steps of a single image, or how many of several images are done. Only a terminal gets it."""

    def __init__(self, image_count: int, done_before: int) -> None:
        self._is_single = image_count == 1
        on_terminal = sys.stderr.isatty()
        if self._is_single:
            self._bar = tqdm(bar_format="{desc}", leave=False, disable=not on_terminal)
        else:
            self._bar = tqdm(total=image_count, initial=done_before, unit="picture", disable=not on_terminal)

    def show_job(self, progress: dict[str, Any]) -> None:
        """Shows what the client's `on_progress` callback was told of a single image's job."""
        if progress["state"] == "refused":
            tqdm.write(f"The server can't take it now; trying again in {progress['retry_after']:.0f} s", sys.stderr)
            return
        self._bar.set_description_str(f"{_describe_stage(progress)}, about {progress['seconds_left']:.0f} s left")

    def end_job(self) -> None:
        if self._is_single:
            self._bar.close()
        else:
            self._bar.update()

    def close(self) -> None:
        self._bar.close()


def _describe_stage(progress: dict[str, Any]) -> str:
    if progress["state"] == "denoising":
        return f"Step {progress['step']} of {progress['steps']}"
    if progress["state"] != "queued":
        return "Finishing"
    if progress["position"]:
        return f"Queued behind {progress['position']}"
    return "Starting"
