"""Swaps a pipeline's models for others, so that a crash at any moment leaves the old ones or the new.

Renaming the new models' folder to `.staging/complete` commits them. They are then moved into place, and whoever next
opens the repository finishes a move that was cut short.
"""

import fcntl
import os
import shutil
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..pipeline.spec.manifest import model_names
from .data_folder import make_data_folder
from .errors import RepositoryError

STAGING = ".staging"
# In the staging folder: where the models that are replaced go, relative to the repository. Without it they are deleted.
_DESTINATION_FILE = "old-goes-to"


@contextmanager
def changing_repository(repository: Path) -> Iterator[Path]:
    """Locks the repository, and yields its staging folder, which holds only an empty folder `old`."""
    staging = repository / STAGING
    with _locked(repository):
        _finish_commit(repository)
        try:
            (staging / "old").mkdir(parents=True)
            yield staging
        finally:
            if not (staging / "complete").exists():
                shutil.rmtree(staging, ignore_errors=True)


def commit(repository: Path, name: str, new: Path, keep_old_in: Path | None) -> None:
    """Makes the models in the folder `new` the pipeline's. Call it within `changing_repository`."""
    staging = repository / STAGING
    for model in model_names(name):
        if (repository / model).exists() and not (new / model).exists():
            # An empty file in a model's place says that the pipeline no longer has it.
            (new / model).touch()
    if keep_old_in:
        make_data_folder(repository)
        keep_old_in.parent.mkdir(parents=True, exist_ok=True)
        (staging / _DESTINATION_FILE).write_text(str(keep_old_in.relative_to(repository)), encoding="utf-8")
    _flush(staging)
    with _interrupts_held():
        new.rename(staging / "complete")
        _finish_commit(repository)


def finish_interrupted_commit(repository: Path) -> None:
    if (repository / STAGING / "complete").exists():
        with _locked(repository):
            _finish_commit(repository)


def _finish_commit(repository: Path) -> None:
    """Moves a committed pipeline's models into place. It is safe to run again after being cut short."""
    staging = repository / STAGING
    old, destination_file = staging / "old", staging / _DESTINATION_FILE
    for model in sorted(staging.glob("complete/[!.]*")):
        if os.path.lexists(repository / model.name):
            (repository / model.name).rename(old / model.name)
        if model.is_dir():
            model.rename(repository / model.name)
    if (staging / "complete").exists() and destination_file.exists() and old.exists():
        old.rename(repository / destination_file.read_text(encoding="utf-8"))
    if staging.exists():
        shutil.rmtree(staging)


@contextmanager
def _locked(repository: Path) -> Iterator[None]:
    descriptor = os.open(repository, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RepositoryError(f"An export is writing to {repository}", fix="wait until it ends") from None
        yield
    finally:
        os.close(descriptor)


@contextmanager
def _interrupts_held() -> Iterator[None]:
    """Ignores Ctrl-C and SIGTERM meanwhile. The export is as good as done, so they have nothing left to save."""
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _flush(folder: Path) -> None:
    """Writes a folder to disk. A full disk may show only now, and a power cut must not leave empty files."""
    for path in (*folder.rglob("*"), folder):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
