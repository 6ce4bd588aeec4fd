"""The device's seconds that requests used before they failed or were cancelled, until a gateway asks for them."""

from dataclasses import dataclass

from .database import Database
from .record_table import RecordTable


@dataclass(frozen=True)
class _Usage:
    device_seconds: float = 0


class UnreportedUsage:
    """Holds a sum for each pipeline and API key."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._sums = RecordTable(database, _Usage)

    def add(self, pipeline: str, key: str, device_seconds: float) -> None:
        with self._database.transaction():
            self._sums.put(f"{pipeline} {key}", _Usage(self.take(pipeline, key) + device_seconds))

    def take(self, pipeline: str, key: str) -> float:
        """Returns the sum, and sets it back to 0."""
        with self._database.transaction():
            usage = self._sums.get(f"{pipeline} {key}") or _Usage()
            self._sums.delete(f"{pipeline} {key}")
        return usage.device_seconds
