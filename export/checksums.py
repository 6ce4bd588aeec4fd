"""SHA-256 checksums of files."""

import hashlib
from functools import cache
from pathlib import Path


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cached_sha256(path: Path) -> str:
    """Returns the file's checksum, and reads the file again only if it has changed.

    A single-file checkpoint is gigabytes long, and each of its components asks for the checksum.
    """
    status = path.stat()
    return _sha256_as_of(path, status.st_size, status.st_ctime_ns)


@cache
def _sha256_as_of(path: Path, size: int, changed_ns: int) -> str:
    """The size and the time are here only to be part of the cache's key."""
    return sha256_of(path)
