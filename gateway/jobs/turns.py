"""Decides which key's stored job goes next, so that each key gets its share of the time that stored jobs have."""

from collections.abc import Collection

from ..store.keys import ApiKey


class Turns:
    """Each key has a clock, which its jobs move on by their device-seconds over its weight. The slowest goes next."""

    def __init__(self) -> None:
        self._now = 0.0
        # Both by the key's id.
        self._clocks: dict[str, float] = {}
        self._last_seconds: dict[str, float] = {}

    def choose(self, keys: Collection[ApiKey]) -> ApiKey:
        for key in keys:
            # A key gains nothing from having had no jobs.
            self._clocks[key.id] = max(self._clocks.get(key.id, 0), self._now)
        chosen = min(keys, key=lambda key: self._clocks[key.id])
        self._now = self._clocks[chosen.id]
        return chosen

    def start(self, key: ApiKey) -> float:
        """Charges the key as much as its last job took, and returns that. Pass it to `end`."""
        expected = self._last_seconds.get(key.id, 0.1)
        self._clocks[key.id] += expected / key.weight
        return expected

    def end(self, key: ApiKey, expected: float, seconds: float) -> None:
        self._clocks[key.id] += (seconds - expected) / key.weight
        if seconds:
            self._last_seconds[key.id] = seconds
