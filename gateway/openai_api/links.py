"""The pictures behind `response_format=url`."""

import secrets
import time
from collections import OrderedDict

LIFE_SECONDS = 3600
_MAX_BYTES = 512 * 2**20
# For links that came beside the picture itself. They have room of their own, so as to push no other out.
_MAX_UNASKED_BYTES = 128 * 2**20


class Links:
    """Kept in memory, under names that can't be guessed."""

    def __init__(self, max_bytes: int = _MAX_BYTES, life_seconds: float = LIFE_SECONDS) -> None:
        self._asked_for, self._unasked = _Files(max_bytes, life_seconds), _Files(_MAX_UNASKED_BYTES, life_seconds)

    def keep(self, file: bytes, extension: str, was_asked_for: bool = True) -> str:
        name = f"{secrets.token_hex(16)}.{extension}"
        (self._asked_for if was_asked_for else self._unasked).keep(name, file)
        return name

    def find(self, name: str) -> bytes | None:
        return self._asked_for.find(name) or self._unasked.find(name)


class _Files:
    """The oldest go first."""

    def __init__(self, max_bytes: int, life_seconds: float) -> None:
        self._room, self._life_seconds = max_bytes, life_seconds
        self._files: OrderedDict[str, tuple[float, bytes]] = OrderedDict()

    def keep(self, name: str, file: bytes) -> None:
        self._room -= len(file)
        self._forget_old()
        self._files[name] = time.monotonic() + self._life_seconds, file

    def find(self, name: str) -> bytes | None:
        self._forget_old()
        return self._files[name][1] if name in self._files else None

    def _forget_old(self) -> None:
        while self._files and (self._room < 0 or next(iter(self._files.values()))[0] <= time.monotonic()):
            self._room += len(self._files.popitem(last=False)[1][1])
