"""Runs each row in a process of its own, which can be stopped in the middle of a compilation, and frees the GPU."""

import json
import os
import signal
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass

from .figures import Figure

# Libraries print too.
_FIGURE_MARK = "figure: "


@dataclass(frozen=True)
class Row:
    name: str
    # With less left, it is not started.
    least_seconds: float
    # Of the whole budget. After that it is stopped, so that the rows behind it get their turn.
    largest_share: float


@dataclass(frozen=True)
class Ending:
    news: str
    has_failed: bool = False


def send(figure: Figure) -> None:
    """From a row's process."""
    print(_FIGURE_MARK + json.dumps(asdict(figure)), flush=True)


class Budget:
    def __init__(self, seconds: float) -> None:
        self._seconds, self._end = seconds, time.monotonic() + seconds

    def run(self, row: Row, command: Sequence[str], is_last: bool) -> Iterator[Figure | Ending]:
        """Its figures as they come, and then how it ended."""
        start = time.monotonic()
        allowed = self._end - start
        if allowed < row.least_seconds:
            yield Ending(f"SKIPPED, since it takes at least {row.least_seconds:g} s and {max(0, allowed):.0f} are left")
            return
        if not is_last:
            allowed = min(allowed, row.largest_share * self._seconds)
        # A group of its own, since a compiler has workers.
        process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True)
        assert process.stdout
        reaper = threading.Thread(target=_end_group, args=(process, allowed))
        reaper.start()
        try:
            for line in process.stdout:
                if line.startswith(_FIGURE_MARK):
                    yield Figure(**json.loads(line.removeprefix(_FIGURE_MARK)))
            reaper.join()
        finally:
            process.kill()
        seconds = time.monotonic() - start
        if not process.wait():
            yield Ending(f"done in {seconds:.0f} s")
        elif seconds >= allowed:
            yield Ending(f"STOPPED after {seconds:.0f} s, and its other figures are skipped")
        else:
            yield Ending(f"FAILED with status {process.returncode}, as it says above", has_failed=True)


def _end_group(process: "subprocess.Popen[str]", seconds: float) -> None:
    with suppress(subprocess.TimeoutExpired):
        process.wait(seconds)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
