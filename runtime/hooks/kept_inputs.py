"""Passes a row's inputs from `prepare` to `finish` in a file, when `finish` needs them for `after` or a big photo.

In the job, a full-size photo would cross Triton's shared memory four times, and wait in the worker's memory.
"""

import pickle
import uuid
from pathlib import Path
from typing import NamedTuple

from ...client.fields import Values
from ...pipeline.images.restoring import Restoring


class KeptInputs(NamedTuple):
    """A row's inputs as `before` left them, and how its image goes back to its photo's size, if it does."""

    values: Values
    restoring: Restoring | None


class KeptInputsFolder:
    """It is inside the run folder, which only the server's user can read or write."""

    def __init__(self, run_folder: Path) -> None:
        self._folder = run_folder / "inputs"
        self._folder.mkdir(mode=0o700, exist_ok=True)

    def put(self, inputs: KeptInputs) -> str:
        """Returns the key to take them by."""
        key = uuid.uuid4().hex
        try:
            with self._path(key).open("xb") as file:
                pickle.dump(inputs, file, pickle.HIGHEST_PROTOCOL)
        except OSError:
            self.delete(key)
            raise
        return key

    def take(self, key: str) -> KeptInputs:
        with self._path(key).open("rb") as file:
            self.delete(key)
            return pickle.load(file)

    def delete(self, key: str) -> None:
        self._path(key).unlink(missing_ok=True)

    def _path(self, key: str) -> Path:
        # Anyone who can reach Triton can send a stage a job, so its key must name no other file.
        return self._folder / uuid.UUID(key).hex
