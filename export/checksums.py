"""SHA-256 checksums of files."""

import hashlib
from functools import cache
from pathlib import Path


def sha256_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def sha256_once(path: Path) -> str:
    """A single file holds every part, and is gigabytes long."""
    status = path.stat()
    return _sha256_as_of(path, status.st_size, status.st_ctime_ns)


@cache
def _sha256_as_of(path: Path, size: int, changed: int) -> str:
    return sha256_of(path)
