"""How each of the server's processes shows the supervisor that it has not hung."""

from contextlib import suppress
from pathlib import Path

BEAT_SECONDS = 1
# A process that is silent for less has only paused, and loses nothing.
HANG_SECONDS = 15


class Heartbeat:
    """A file's time stamp. It is not in the shared state, since a process that has hung may hold that locked."""

    def __init__(self, run_folder: Path, name: str) -> None:
        self._file = run_folder / f"{name}.heartbeat"

    def beat(self) -> None:
        # The folder goes when the server stops.
        with suppress(OSError):
            self._file.touch()

    def read(self) -> int:
        """Returns a number that changes with each beat."""
        try:
            return self._file.stat().st_mtime_ns
        except OSError:
            return 0
