"""A model repository on disk: which pipelines it holds, and replacing one without ever breaking it.

A pipeline is built in a hidden staging folder, and then committed. The version that it replaces is kept.
"""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from ..pipeline.spec.manifest import Manifest, model_names
from .commit import changing_repository, commit, finish_interrupted_commit
from .errors import NewerFormatError, RepositoryError
from .history import (
    History,
    current_number,
    delete_old_versions,
    is_same_version,
    read_history,
    share_unchanged_files,
    write_history,
)
from .manifest_file import MANIFEST_FILE, read_manifest, write_manifest
from .stored_versions import IN_USE_FILE, StoredVersion, kept_folder, kept_versions, read_version

# It has a folder for each pipeline, with what an export finished before it failed.
FINISHED_FOLDER = ".finished"


def pipeline_names(repository: Path) -> list[str]:
    return sorted(path.parent.name for path in repository.glob(f"[!.]*/{MANIFEST_FILE}"))


def exported_pipelines(repository: Path, replaced: str) -> list[Manifest]:
    """Returns the manifests that can be read, with that of the pipeline `replaced` first."""
    manifests = []
    for name in sorted(pipeline_names(repository), key=lambda name: name != replaced):
        try:
            manifests.append(read_manifest(repository, name))
        except RepositoryError as error:
            # Export is the fix for a damaged pipeline, but must not overwrite what it is too old to read.
            if name == replaced and isinstance(error, NewerFormatError):
                raise
    return manifests


def open_repository(repository: Path) -> list[Manifest]:
    """Returns every pipeline's manifest, having checked that its files are all there."""
    finish_interrupted_commit(repository)
    names = pipeline_names(repository)
    if not names:
        problem = "holds no pipeline" if repository.is_dir() else "does not exist"
        raise RepositoryError(
            f"The repository {repository} {problem}",
            fix="run `ops export` (try --model demo), or pass another --repository",
        )
    return [read_version(repository, name).manifest for name in names]


def open_pipeline(repository: Path, name: str) -> StoredVersion:
    """Returns one pipeline's current version, whatever state the others are in."""
    finish_interrupted_commit(repository)
    if name not in pipeline_names(repository):
        raise no_such_pipeline(repository, name)
    return read_version(repository, name)


def find_version(repository: Path, name: str, number: int) -> StoredVersion | None:
    """Returns that version, whether it is current or kept, or None if it is gone or damaged."""
    # Twice, since an export may move it from the one place to the other meanwhile.
    for folder in (repository, kept_folder(repository, name, number)) * 2:
        finish_interrupted_commit(repository)
        with suppress(RepositoryError):
            if (version := read_version(folder, name)).number == number:
                return version
    return None


def no_such_pipeline(repository: Path, name: str) -> RepositoryError:
    names = ", ".join(pipeline_names(repository)) or "none"
    return RepositoryError(f"The repository {repository} has no pipeline named {name}; it has: {names}")


@contextmanager
def replacing_pipeline(repository: Path, name: str, versions_kept: int | None = None) -> Iterator[Path]:
    """Yields an empty folder. If the block ends well, the models written there become the pipeline's next version.

    If they are the current version over again, they take its place and its number. `versions_kept` counts the current
    one, and is remembered for later exports.
    """
    is_new = not repository.exists()
    repository.mkdir(parents=True, exist_ok=True)
    try:
        with _new_folder(repository, name) as new:
            yield new
            history = read_history(repository, name)
            is_repeat = is_same_version(new, repository, name)
            if versions_kept:
                history.versions_kept = versions_kept
                write_history(repository, name, history)
            if is_repeat:
                _commit_as_same_version(repository, name, new)
            else:
                _commit_as_next_version(repository, name, new)
            if versions_kept or not is_repeat:
                delete_old_versions(repository, name, history.versions_kept)
    finally:
        if is_new:
            with suppress(OSError):
                repository.rmdir()


@contextmanager
def changing_pipeline(
    repository: Path, name: str, without: tuple[str, ...], keeps_number: bool = False
) -> Iterator[Path]:
    """As `replacing_pipeline`, but the folder starts with the pipeline's own files, except those in `without`.

    It is no export, so it pushes no kept version out. With `keeps_number`, the result is still the same version.
    """
    with _new_folder(repository, name) as new:
        left_out = shutil.ignore_patterns(*without)
        for model in filter(lambda model: (repository / model).exists(), model_names(name)):
            # The ensemble's small files are copied, so they may be written to. A link would change the old pipeline.
            copy: Callable[[str, str], object] = shutil.copyfile if model == name else link_or_copy
            shutil.copytree(repository / model, new / model, ignore=left_out, copy_function=copy)
        yield new
        if keeps_number or is_same_version(new, repository, name):
            _commit_as_same_version(repository, name, new)
        else:
            _commit_as_next_version(repository, name, new)


def link_or_copy(source: str | Path, destination: str | Path) -> None:
    with suppress(OSError):
        return os.link(source, destination)
    shutil.copyfile(source, destination)


@contextmanager
def _new_folder(repository: Path, name: str) -> Iterator[Path]:
    with changing_repository(repository) as staging:
        taken = [model for model in model_names(name) if (repository / model).exists()]
        if taken and name not in pipeline_names(repository) and not kept_versions(repository, name):
            raise RepositoryError(
                f"{repository / taken[0]} exists, and no manifest says that it is ours",
                fix="move it, or pass another --name",
            )
        (staging / "new").mkdir()
        yield staging / "new"


def _commit_as_same_version(repository: Path, name: str, new: Path) -> None:
    _set_number(new, name, current_number(repository, name))
    # The very same file, so that a server which is using this version still has its lock on it.
    if (repository / name / IN_USE_FILE).exists():
        (new / name / IN_USE_FILE).unlink(missing_ok=True)
        link_or_copy(repository / name / IN_USE_FILE, new / name / IN_USE_FILE)
    commit(repository, name, new, keep_old_in=None)


def _commit_as_next_version(repository: Path, name: str, new: Path) -> None:
    keep_old_in = None
    if (repository / name).exists():
        keep_old_in = free_folder_for_current(repository, name)
    history = read_history(repository, name)
    history.last_version += 1
    _set_number(new, name, history.last_version)
    share_unchanged_files(new, repository)
    if history != History(last_version=1):
        write_history(repository, name, history)
    commit(repository, name, new, keep_old_in)


def free_folder_for_current(repository: Path, name: str) -> Path:
    """Returns the folder to keep the current version in. It doesn't exist yet."""
    folder = kept_folder(repository, name, current_number(repository, name))
    # Someone has copied a pipeline over the current one, with a number that was taken. Neither may be lost.
    if folder.exists():
        history = read_history(repository, name)
        history.last_version += 1
        write_history(repository, name, history)
        _set_number(repository, name, history.last_version)
        return kept_folder(repository, name, history.last_version)
    return folder


def _set_number(folder: Path, name: str, number: int) -> None:
    """Writes the version into the manifest, and into the description that clients of stock Triton read."""
    from .configs import ensemble_config, write_ensemble

    manifest = read_manifest(folder, name)
    if manifest.version != number:
        manifest = replace(manifest, version=number)
        write_manifest(manifest, folder)
        write_ensemble(folder, ensemble_config(manifest, runs_on=manifest.target))
