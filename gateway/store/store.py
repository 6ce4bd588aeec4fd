"""Opens the store."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from sqlalchemy import select

from .database import MAX_CONNECTIONS, Database, parse_database_url, sqlite_url
from .deliveries import DeliveryTable
from .errors import StoreError
from .files import Files
from .job_queue import JobQueue
from .jobs import JobLimits, JobTable
from .keys import KeyTable
from .schema import stores
from .storage import BucketStorage, FolderStorage, Storage, sync_folder
from .usage import UsageTable
from .webui_options import WebUiOptionsTable

T = TypeVar("T")

DATABASE_FILE = "store.db"
# It tells a server that can't open the database that it must not start without it.
HAS_KEYS_FILE = "has-keys"


@dataclass(frozen=True)
class StoreLocation:
    """The flags --state, --database and --storage. The folder holds whatever has no URL."""

    folder: Path
    database_url: str | None = field(default=None, repr=False)
    storage_url: str | None = None

    @property
    def uses_folder(self) -> bool:
        return not (self.database_url and self.storage_url)


class Store:
    """Its parts' methods block, and threads may share them. From an event loop, call them through `run`."""

    def __init__(self, location: StoreLocation, limits: JobLimits | None = None, with_files: bool = True) -> None:
        """Makes the store if it doesn't exist. Without `with_files`, the storage is never touched."""
        storage: Storage = FolderStorage(location.folder)
        if location.storage_url:
            storage = BucketStorage(location.storage_url)
        url = sqlite_url(location.folder / DATABASE_FILE)
        if location.database_url:
            url = parse_database_url(location.database_url)
        if not location.database_url or (with_files and location.uses_folder):
            _make_private(location.folder, with_database=not location.database_url)
        self.database = database = Database(url)
        database.migrate()
        self.keys = KeyTable(database, None if location.database_url else location.folder / HAS_KEYS_FILE)
        self.usage = UsageTable(database)
        self.webui_options = WebUiOptionsTable(database)
        self.files = Files(database, storage)
        self.deliveries = DeliveryTable(database)
        self.jobs = JobTable(database, self.files, self.deliveries, limits or JobLimits())
        self.queue = JobQueue(database, self.jobs, self.files, self.usage)
        self._threads = ThreadPoolExecutor(MAX_CONNECTIONS, "store")
        if with_files and (location.database_url or location.storage_url):
            self._require_own_storage(storage)

    async def run(self, method: Callable[..., T], *arguments: Any) -> T:
        """It has threads of its own, so that a database which is slow to answer holds up no other work."""
        return await asyncio.get_running_loop().run_in_executor(self._threads, method, *arguments)

    def __enter__(self) -> "Store":
        return self

    def __exit__(self, *exception: object) -> None:
        self._threads.shutdown(cancel_futures=True)
        self.database.close()

    def _require_own_storage(self, storage: Storage) -> None:
        """Gateways that shared a database but not its files would lose each other's photos and pictures.

        So the first gateway leaves a marker in its storage, and the others must find it in theirs.
        """
        with self.database.writing() as connection:
            store_id, has_marker = connection.execute(select(stores).with_for_update()).one()
            marker = f"marker/{store_id}"
            if not has_marker:
                storage.write(marker, b"sdtriton")
                connection.execute(stores.update().values(has_marker=True))
            elif storage.read(marker) is None:
                raise StoreError(
                    f"The files of the database {self.database.name} are not in {storage.name}; give all its gateways "
                    "the same --storage, or to move the files, copy `marker/`, `photos/` and `pictures/` there"
                )


def _make_private(folder: Path, with_database: bool) -> None:
    """It holds callers' prompts and photos, so other users of the machine may only see whether it has keys."""
    try:
        if not folder.is_dir():
            folder.mkdir(0o711, parents=True, exist_ok=True)
            sync_folder(folder.parent)
        # The folder may have been there already, and be open to all. SQLite's other files take this one's permissions.
        if with_database and not (folder / DATABASE_FILE).exists():
            (folder / DATABASE_FILE).touch(0o600)
    except OSError as error:
        raise StoreError(f"Can't keep jobs and keys in {folder} ({error.strerror}); pass another --state") from None
