"""Checks and writes the files that commands save. No file is overwritten unless the user named it."""

import itertools
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import SdtritonError

FORMAT_OF_SUFFIX = {".png": "png", ".jpg": "jpeg", ".jpeg": "jpeg", ".webp": "webp"}


class OutputPathError(SdtritonError):
    """The path that the user gave for the output can't be used."""


def image_format_of(path: Path) -> str:
    """Returns the `output_format` that a file's suffix stands for."""
    if path.suffix.lower() not in FORMAT_OF_SUFFIX:
        raise OutputPathError(f"{path} must end in one of {', '.join(FORMAT_OF_SUFFIX)}.")
    return FORMAT_OF_SUFFIX[path.suffix.lower()]


def check_writable(path: Path, is_folder: bool = False) -> None:
    """Makes the folder, and checks that the path can be written. Call it before the work, so that no result is lost."""
    folder = path if is_folder else path.parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OutputPathError(f"Can't make the folder {folder} ({error.strerror}); pass another -o.") from error
    if not os.access(folder, os.W_OK) or (path.is_file() and not os.access(path, os.W_OK)):
        raise OutputPathError(f"Can't write to {path}; pass another -o.")


def first_unused_path(path: Path) -> Path:
    """Returns `path`, or if that exists, the first free name like it."""
    return next(candidate for candidate in _numbered_paths(path) if not candidate.exists())


def write_output(named: Path | None, default: Path, content: bytes) -> Path:
    """Replaces the file that the user named. If none was named, it writes a new file with a name like the default."""
    if named:
        return write_over(named, content)
    return write_new(default, content)


def write_new(path: Path, content: bytes) -> Path:
    """Writes `path`, or if that exists, the first free name like it. Returns the path that it wrote."""
    with _written_beside(path, content) as written:
        for candidate in _numbered_paths(path):
            with suppress(FileExistsError):
                # This claims the name, which a rename alone would take from another file.
                candidate.touch(exist_ok=False)
                return written.replace(candidate)
    raise AssertionError("there is always another name")


def write_over(path: Path, content: bytes) -> Path:
    """Replaces `path` atomically: if writing fails, the old file is still whole."""
    target = path.resolve()
    with _written_beside(target, content) as written:
        written.replace(target)
    return path


@contextmanager
def _written_beside(path: Path, content: bytes) -> Iterator[Path]:
    """Yields a hidden file with the content, to be renamed. So no kill leaves half a file under a name that counts."""
    written = path.with_name(f".sdtriton-{secrets.token_hex(4)}.partial")
    try:
        with written.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        yield written
    except OSError as error:
        raise SdtritonError(f"Can't save in {path.parent} ({error.strerror}); pass another -o") from error
    finally:
        with suppress(OSError):
            written.unlink()


def _numbered_paths(path: Path) -> Iterator[Path]:
    """Yields a.png, a-2.png, a-3.png and so on."""
    yield path
    for number in itertools.count(2):
        yield path.with_stem(f"{path.stem}-{number}")
