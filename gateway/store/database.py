"""The store's database: SQLite or PostgreSQL, behind one interface."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Table, TextClause, create_engine, event, inspect, make_url, text
from sqlalchemy import exc as sql_errors

from ...client.errors import InvalidRequestError
from .errors import AlreadyExistsError, DiskFullError, StoreError
from .schema import FORMAT_VERSION

MAX_CONNECTIONS = 8
_LOCK_WAIT_SECONDS = 30
# Without these, a call to a server that has vanished would wait for many minutes.
_POSTGRESQL_DEFAULTS = {"connect_timeout": "5", "tcp_user_timeout": "15000", "keepalives_idle": "15"}
# Any number will do, as long as every gateway uses the same.
_MIGRATION_LOCK = 0x5D7217
_POSTGRESQL_DISK_FULL = "53100"


def sqlite_url(file: Path) -> URL:
    return URL.create("sqlite", database=str(file.absolute()))


def parse_database_url(given: str) -> URL:
    """Raises an error that doesn't repeat the URL, since that may hold a password."""
    try:
        url = make_url(given.strip())
    except (sql_errors.ArgumentError, ValueError):
        url = None
    if url is None or url.get_backend_name() not in ("postgres", "postgresql"):
        raise InvalidRequestError("--database must be postgresql://USER:PASSWORD@HOST/NAME; leave it out for SQLite")
    return url.set(drivername="postgresql+psycopg", query={**_POSTGRESQL_DEFAULTS, **url.query})


class Database:
    """Threads and processes may use it at once. A write is on disk when its block ends."""

    def __init__(self, url: URL) -> None:
        self._is_sqlite = url.drivername == "sqlite"
        self.name = str(url.database)
        self._one_writer: AbstractContextManager[object] = nullcontext()
        # A statement's parameters hold prompts, and must stay out of errors.
        self._engine = create_engine(
            url, hide_parameters=True, pool_size=MAX_CONNECTIONS, pool_pre_ping=not self._is_sqlite
        )
        if self._is_sqlite:
            event.listen(self._engine, "connect", _set_up_sqlite)
            # SQLite's own writers wait by sleeping, for up to 100 ms at a time.
            self._one_writer = threading.Lock()
        else:
            self.name = f"{url.database} at {url.host or 'localhost'}"

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        with self._translating_errors(), self._engine.connect() as connection:
            yield connection

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        """Makes the block one transaction. On PostgreSQL others run beside it, so lock the rows that it relies on."""
        with self._translating_errors(), self._one_writer, self._engine.begin() as connection:
            if self._is_sqlite:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection

    def add_to_row(self, connection: Connection, table: Table, key: dict[str, Any], amounts: dict[str, Any]) -> None:
        """Adds the amounts to the columns of the row with this primary key, which starts at zero."""
        connection.execute(_upsert(table.name, tuple(key), tuple(amounts)), key | amounts)

    def migrate(self) -> None:
        """Makes the tables, or brings them to this version's format. Gateways that start together take turns."""
        with self.reading() as connection:
            if _read_format_version(connection) == FORMAT_VERSION:
                return
        # It is slow to import, and seldom needed.
        from alembic import command
        from alembic.config import Config

        with self.writing() as connection:
            if not self._is_sqlite:
                connection.execute(text(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})"))
            found = _read_format_version(connection)
            if found and not (found.isdecimal() and int(found) <= int(FORMAT_VERSION)):
                raise StoreError(
                    f"The database {self.name} has the format {found}, and this sdtriton reads up to "
                    f"{FORMAT_VERSION}; upgrade sdtriton, or if the database is another program's, use an empty one"
                )
            config = Config(attributes={"connection": connection})
            config.set_main_option("script_location", f"{__package__}:migrations")
            command.upgrade(config, "head")

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except sql_errors.IntegrityError:
            raise AlreadyExistsError("The store has such a record already") from None
        except (sql_errors.DBAPIError, sql_errors.TimeoutError) as error:
            cause = getattr(error, "orig", error)
            # Later lines may quote a row.
            message = f"The database {self.name} failed: {str(cause).splitlines()[0]}"
            if getattr(cause, "sqlite_errorname", None) == "SQLITE_FULL":
                raise DiskFullError(message) from None
            if getattr(cause, "sqlstate", None) == _POSTGRESQL_DISK_FULL:
                raise DiskFullError(message) from None
            raise StoreError(message) from None


@cache
def _upsert(table: str, key: tuple[str, ...], amounts: tuple[str, ...]) -> TextClause:
    """Both databases take this text. SQLAlchemy's own upserts are compiled anew at each use, which is slow."""
    columns, sums = (*key, *amounts), (f"{name} = {table}.{name} + excluded.{name}" for name in amounts)
    return text(
        f"INSERT INTO {table} ({', '.join(columns)}) VALUES (:{', :'.join(columns)}) "
        f"ON CONFLICT ({', '.join(key)}) DO UPDATE SET {', '.join(sums)}"
    )


def _set_up_sqlite(connection: Any, record: object) -> None:
    # `writing` begins each transaction itself.
    connection.isolation_level = None
    connection.execute(f"PRAGMA busy_timeout = {1000 * _LOCK_WAIT_SECONDS}")
    connection.execute("PRAGMA journal_mode = WAL")
    # With less, a power cut could lose the last jobs that were accepted.
    connection.execute("PRAGMA synchronous = FULL")


def _read_format_version(connection: Connection) -> str | None:
    if not inspect(connection).has_table("alembic_version"):
        return None
    return connection.scalar(text("SELECT version_num FROM alembic_version"))
