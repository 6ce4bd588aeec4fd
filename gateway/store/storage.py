"""Where the store's files are: a folder, or an S3 bucket. A name is a kind's folder, a slash, and a file's name."""

import errno
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Protocol

from ...client.errors import InvalidRequestError
from .errors import DiskFullError, StoreError

# New work is refused while less than this is free, or a twentieth of a small disk, so that accepted jobs can end.
_RESERVED_BYTES = 256 * 2**20
_RETRY_SECONDS = 10
_FILE_NAME = re.compile(r"[0-9a-f]{32}")


class Storage(Protocol):
    """A file is written once, and nobody reads it until that has returned."""

    name: str

    def write(self, name: str, content: bytes) -> None:
        """Returns once the file would survive a power cut."""

    def read(self, name: str) -> bytes | None:
        """Returns None if there is no such file."""

    def delete(self, names: Sequence[str]) -> None:
        """It is no error if some are gone already."""

    def require_room(self, size: int) -> None:
        """Raises DiskFullError if new work of this size should be refused."""


class FolderStorage:
    """It doesn't use obstore, whose local files are not synced to disk."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.name = str(folder)

    def write(self, name: str, content: bytes) -> None:
        path = self._folder / name
        with self._translating_errors():
            if not path.parent.exists():
                path.parent.mkdir(0o700, exist_ok=True)
                sync_folder(self._folder)
            with path.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            sync_folder(path.parent)

    def read(self, name: str) -> bytes | None:
        with self._translating_errors(), suppress(FileNotFoundError):
            return (self._folder / name).read_bytes()
        return None

    def delete(self, names: Sequence[str]) -> None:
        with self._translating_errors():
            for name in names:
                (self._folder / name).unlink(missing_ok=True)

    def require_room(self, size: int) -> None:
        with self._translating_errors():
            disk = shutil.disk_usage(self._folder)
        if disk.free - size < min(_RESERVED_BYTES, disk.total / 20):
            raise DiskFullError(f"The disk of {self.name} has only {disk.free >> 20} MB free")

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            error_class = DiskFullError if error.errno in (errno.ENOSPC, errno.EDQUOT) else StoreError
            raise error_class(f"The folder {self.name} failed: {error.strerror}") from None


class BucketStorage:
    """Takes its credentials, region and endpoint from the usual `AWS_*` variables."""

    def __init__(self, url: str) -> None:
        from obstore.store import S3Store

        self.name = url.strip()
        if not self.name.startswith("s3://") or "@" in self.name or "?" in self.name:
            raise InvalidRequestError(
                "--storage must be s3://BUCKET or s3://BUCKET/PREFIX; `AWS_*` variables set the rest"
            )
        with self._translating_errors():
            self._bucket = S3Store.from_url(
                self.name,
                # Only an endpoint that the operator wrote with http:// is called without TLS.
                client_options={"allow_http": True},
                retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=_RETRY_SECONDS)},
            )

    def write(self, name: str, content: bytes) -> None:
        with self._translating_errors():
            self._bucket.put(name, content, use_multipart=False)

    def read(self, name: str) -> bytes | None:
        with self._translating_errors(), suppress(FileNotFoundError):
            return self._bucket.get(name).bytes().to_bytes()
        return None

    def delete(self, names: Sequence[str]) -> None:
        with self._translating_errors():
            self._bucket.delete(names)

    def require_room(self, size: int) -> None:
        """A bucket doesn't say how much room it has."""

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        from obstore.exceptions import BaseError

        try:
            yield
        except (BaseError, OSError) as error:
            # A picture's name is its link's secret.
            cause = _FILE_NAME.sub("...", str(error).splitlines()[0])
            raise StoreError(f"The bucket {self.name} failed: {cause[:400]}") from None


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
