"""What a server's processes share: a SQLite file of its requests, and of the facts that they are scheduled by."""

import fcntl
import json
import os
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

_SCHEMA = """
CREATE TABLE IF NOT EXISTS tickets (
    id INTEGER PRIMARY KEY AUTOINCREMENT, place, priority, arrival, allowance, deadline, total, work,
    device, pipeline, generation, stage, handed_at, step, steps, stopped, position, forecast
);
CREATE INDEX IF NOT EXISTS queue ON tickets (device, place);
CREATE TABLE IF NOT EXISTS handles (pipeline, job_id, ticket INTEGER, outcome, PRIMARY KEY (pipeline, job_id));
CREATE INDEX IF NOT EXISTS handles_by_ticket ON handles (ticket);
CREATE TABLE IF NOT EXISTS facts (key PRIMARY KEY, value) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS counts (pipeline, name, label, value, PRIMARY KEY (pipeline, name, label)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS timings (id INTEGER PRIMARY KEY, pipeline, seconds);
"""


class SharedState:
    """Threads may share one. Readers never wait."""

    def __init__(self, folder: Path, one_connection: bool = False) -> None:
        """Each thread has a connection of its own. With `one_connection` they share one, and must take turns."""
        self._folder = folder
        self._local: Any = SimpleNamespace() if one_connection else threading.local()
        with self._locked():
            self._connection.execute("PRAGMA journal_mode = WAL")
            self._connection.executescript(_SCHEMA)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """One transaction. A block inside another joins it."""
        if self._connection.in_transaction:
            yield
            return
        with self._locked(), self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            yield

    def write(self, statement: str, *values: object) -> sqlite3.Cursor:
        with self.writing():
            return self._connection.execute(statement, values)

    def read(self, columns: Sequence[str], rest: str, *values: object) -> list[list[Any]]:
        """`SELECT columns FROM rest`. As one JSON value, since sqlite3 gives up the GIL at every row."""
        inner = ", ".join(f"{column} AS c{index}" for index, column in enumerate(columns))
        outer = ", ".join(f"c{index}" for index in range(len(columns)))
        query = f"SELECT json_group_array(json_array({outer})) FROM (SELECT {inner} FROM {rest})"
        return json.loads(self._connection.execute(query, values).fetchall()[0][0])

    def has_changed(self) -> bool:
        """By another connection, since this one last asked."""
        version = self._connection.execute("PRAGMA data_version").fetchall()
        changed, self._local.version = version != getattr(self._local, "version", None), version
        return changed

    def fact(self, key: str, default: Any = None) -> Any:
        rows = self._connection.execute("SELECT value FROM facts WHERE key = ?", (key,)).fetchall()
        return json.loads(rows[0][0]) if rows else default

    def facts(self, prefix: str) -> dict[str, Any]:
        return {key: json.loads(value) for key, value in self.read(["key", "value"], "facts") if key.startswith(prefix)}

    def set_fact(self, key: str, value: object) -> None:
        self.write("REPLACE INTO facts VALUES (?, ?)", key, json.dumps(value))

    @property
    def _connection(self) -> sqlite3.Connection:
        if not hasattr(self._local, "connection"):
            self._local.connection = sqlite3.connect(
                self._folder / "ledger.db", timeout=60, isolation_level=None, check_same_thread=False
            )
            # It is of no use after a crash.
            self._local.connection.execute("PRAGMA synchronous = OFF")
        return self._local.connection

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """SQLite's own writers wait by sleeping, for up to 100 ms at a time. The kernel wakes these at once."""
        descriptor = os.open(self._folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)
