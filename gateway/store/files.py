"""The store's photos and pictures, and when each is deleted."""

import re
import secrets
import time
from collections.abc import Collection, Mapping
from contextlib import suppress

from sqlalchemy import Connection, delete, func, insert, select, update

from .database import Database
from .errors import StoreError
from .schema import expiring_files
from .storage import Storage

LINK_TTL_SECONDS = 3600
# A response with no `response_format` has a link beside the image itself. Such links have a limit of their own, so that
# they never evict one that a caller asked for.
MAX_LINKED_BYTES = {"requested link": 2 * 2**30, "unrequested link": 512 * 2**20}
_PICTURES = "pictures/"
_LINK_NAME = re.compile(r"[0-9a-f]{32}\.[a-z]{3,4}")
# A file that no job has taken on by then was left by a crash.
_UNCLAIMED_SECONDS = 3600
_BATCH = 200


def new_picture_name(file_format: str) -> str:
    """It can't be guessed, so its link needs no key."""
    return f"{_PICTURES}{secrets.token_hex(16)}.{file_format}"


def new_photo_name() -> str:
    return f"photos/{secrets.token_hex(16)}"


class Files:
    """Each file is recorded before it is written, and the record stays until the file is deleted or a job has it."""

    def __init__(self, database: Database, storage: Storage) -> None:
        self._database = database
        self.storage = storage

    def add_links(self, pictures: Mapping[str, bytes], was_requested: bool) -> None:
        """Stores the pictures of a caller who waited for them."""
        self.storage.require_room(sum(map(len, pictures.values())))
        self._add(pictures, "requested link" if was_requested else "unrequested link", LINK_TTL_SECONDS)

    def add_for_job(self, files: Mapping[str, bytes]) -> None:
        """Stores files that a job is about to take on, with `keep`."""
        self._add(files, "job", _UNCLAIMED_SECONDS)

    def read_link(self, name: str) -> bytes | None:
        """Takes the last part of a link, as a caller sent it."""
        if not _LINK_NAME.fullmatch(name):
            return None
        return self.storage.read(_PICTURES + name)

    def keep(self, connection: Connection, names: Collection[str]) -> None:
        """Call it in the transaction that gives the files to a job."""
        if names:
            connection.execute(delete(expiring_files).where(expiring_files.c.name.in_(names)))

    def discard(self, connection: Connection, names: Collection[str]) -> None:
        """Call it in the transaction that takes the files from a job."""
        if names:
            rows = [{"name": name, "kind": "job", "size": 0, "expires_at": 0} for name in names]
            connection.execute(insert(expiring_files), rows)

    def delete_expired(self) -> bool:
        """Deletes some of the files that are due, and returns whether there were any."""
        with self._database.reading() as connection:
            due = select(expiring_files.c.name).where(expiring_files.c.expires_at <= time.time())
            names = connection.scalars(due.limit(_BATCH)).all()
        if names:
            self.storage.delete(names)
            with self._database.writing() as connection:
                connection.execute(delete(expiring_files).where(expiring_files.c.name.in_(names)))
        return bool(names)

    def expire_excess_links(self) -> None:
        """Where the links of a kind are past their limit, the oldest become due."""
        files = expiring_files.c
        for kind, limit in MAX_LINKED_BYTES.items():
            size_with_newer = func.sum(files.size).over(order_by=files.expires_at.desc()).label("size")
            links = select(files.expires_at, size_with_newer).where(files.kind == kind).subquery()
            with self._database.reading() as connection:
                latest = connection.scalar(select(func.max(links.c.expires_at)).where(links.c.size > limit))
            if latest:
                with self._database.writing() as connection:
                    excess = update(expiring_files).where(files.kind == kind, files.expires_at <= latest)
                    connection.execute(excess.values(expires_at=0))

    def _add(self, files: Mapping[str, bytes], kind: str, seconds: float) -> None:
        if not files:
            return
        expires_at = time.time() + seconds
        rows = [
            {"name": name, "kind": kind, "size": len(file), "expires_at": expires_at} for name, file in files.items()
        ]
        with self._database.writing() as connection:
            # An earlier try may have got this far.
            self.keep(connection, files)
            connection.execute(insert(expiring_files), rows)
        try:
            for name, file in files.items():
                self.storage.write(name, file)
        except StoreError:
            # On a full disk, what was written would take the room that a retry needs.
            with suppress(StoreError):
                self.storage.delete(list(files))
            raise
