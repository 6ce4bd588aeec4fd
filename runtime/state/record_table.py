"""Stores small dataclasses by key."""

import json
from typing import Generic, TypeVar

from .database import Database

SCHEMA = "CREATE TABLE IF NOT EXISTS records (kind, key, fields, PRIMARY KEY (kind, key)) WITHOUT ROWID;"

T = TypeVar("T")


class RecordTable(Generic[T]):
    """The records of one dataclass, whose fields must be plain JSON values."""

    def __init__(self, database: Database, record_class: type[T]) -> None:
        self._database = database
        self._class = record_class

    def get(self, key: str) -> T | None:
        row = self._database.read_one("SELECT fields FROM records WHERE kind = ? AND key = ?", self._kind, key)
        if row is None:
            return None
        return self._class(**json.loads(row[0]))

    def all(self) -> dict[str, T]:
        rows = self._database.read_many(["key", "fields"], "records WHERE kind = ?", self._kind)
        return {key: self._class(**json.loads(fields)) for key, fields in rows}

    def put(self, key: str, record: T) -> None:
        self._database.write("REPLACE INTO records VALUES (?, ?, ?)", self._kind, key, json.dumps(vars(record)))

    def delete(self, key: str) -> None:
        self._database.write("DELETE FROM records WHERE kind = ? AND key = ?", self._kind, key)

    @property
    def _kind(self) -> str:
        return self._class.__name__
