"""The SQLite file behind the shared state. Only the tables in this folder use it; everyone else calls their methods."""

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


class Database:
    """A SQLite file that several processes and threads use at once. Readers never wait."""

    def __init__(self, folder: Path, schema: str, one_connection: bool = False) -> None:
        """Each thread gets a connection of its own. With `one_connection` they share one, and must take turns."""
        self._folder = folder
        self._local: Any = threading.local()
        if one_connection:
            self._local = SimpleNamespace()
        with self._write_lock():
            self._connection.execute("PRAGMA journal_mode = WAL")
            self._connection.executescript(schema)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Makes the block one write transaction. A block inside another joins the outer one."""
        if self._connection.in_transaction:
            yield
            return
        with self._write_lock(), self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            yield

    def write(self, statement: str, *values: object) -> sqlite3.Cursor:
        with self.transaction():
            return self._connection.execute(statement, values)

    def read_one(self, query: str, *values: object) -> tuple[Any, ...] | None:
        """Runs a query that has at most one row."""
        # `fetchone` would leave the read transaction open.
        rows = self._connection.execute(query, values).fetchall()
        return rows[0] if rows else None

    def read_many(self, columns: Sequence[str], source: str, *values: object) -> list[list[Any]]:
        """Runs `SELECT columns FROM source`.

        The rows come back as one JSON value, since sqlite3 gives up the GIL at every row, and on a busy process each
        of those costs a thread switch.
        """
        inner = ", ".join(f"{column} AS c{index}" for index, column in enumerate(columns))
        outer = ", ".join(f"c{index}" for index in range(len(columns)))
        query = f"SELECT json_group_array(json_array({outer})) FROM (SELECT {inner} FROM {source})"
        return json.loads(self._connection.execute(query, values).fetchall()[0][0])

    def has_changed(self) -> bool:
        """Whether another connection has written since this one last asked."""
        previous = getattr(self._local, "data_version", None)
        self._local.data_version = self.read_one("PRAGMA data_version")
        return self._local.data_version != previous

    @property
    def _connection(self) -> sqlite3.Connection:
        if not hasattr(self._local, "connection"):
            self._local.connection = sqlite3.connect(
                self._folder / "state.db", timeout=60, isolation_level=None, check_same_thread=False
            )
            # The file is of no use after a crash, so it need not survive one.
            self._local.connection.execute("PRAGMA synchronous = OFF")
        return self._local.connection

    @contextmanager
    def _write_lock(self) -> Iterator[None]:
        """SQLite's own writers wait by sleeping, for up to 100 ms at a time. With `flock` the kernel wakes them."""
        descriptor = os.open(self._folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)
