"""Remembers which versions an `ops serve` is serving, so that one which is killed comes back on the same ones.

The record is a file in the user's cache, since the repository may be read-only. A server holds a lock on its own, and
deletes it when it is asked to stop. So a file that nobody has locked is what a crash has left.
"""

import fcntl
import hashlib
import json
import os
import secrets
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from pydantic import TypeAdapter

from ..client.files.cache import cache_folder
from ..client.reporting import Report

# Each pipeline's version, by its name.
_NUMBERS = TypeAdapter(dict[str, int])


class ServingRecord:
    """One server's record. It takes over that of a server of the same repository that crashed, if there is one."""

    def __init__(self, repository: Path, warn: Report) -> None:
        self._warn = warn
        self._file: BinaryIO | None = None
        self.left_by_crash: dict[str, int] | None = None
        folder, prefix = cache_folder() / "serving", hashlib.sha256(os.fsencode(repository.resolve())).hexdigest()[:32]
        self.path = folder / f"{prefix}-{secrets.token_hex(8)}.json"
        with suppress(OSError):
            for path in folder.glob(f"{prefix}-*.json"):
                if self._take_over(path):
                    break

    def write(self, numbers: dict[str, int]) -> None:
        """Replaces the file whole. The new one is locked before it has the name that other servers look for."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            file = self.path.with_suffix(".writing").open("wb", buffering=0)
            fcntl.flock(file, fcntl.LOCK_EX)
            file.write(json.dumps(numbers).encode())
            os.fsync(file.fileno())
            os.replace(file.name, self.path)
        except OSError as error:
            return self._warn(f"Warning: if `ops serve` is killed, it won't know which versions it served ({error}).")
        if self._file:
            self._file.close()
        self._file = file

    def delete(self) -> None:
        with suppress(OSError):
            self.path.unlink()

    def _take_over(self, path: Path) -> bool:
        with suppress(OSError, ValueError):
            file = path.open("r+b")
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # Its server may just have replaced or deleted it.
                if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    self.left_by_crash = _NUMBERS.validate_json(file.read())
                    self.path, self._file = path, file
            finally:
                if not self._file:
                    file.close()
        return bool(self._file)
