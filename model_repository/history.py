"""Numbers a pipeline's versions, tells a new version from a repeated export, and deletes the oldest."""

import filecmp
import os
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pydantic import RootModel

from ..pipeline.spec.manifest import Manifest, model_names
from .data_folder import make_data_folder
from .errors import RepositoryError
from .manifest_file import read_manifest
from .manifest_schema import StoredModel
from .stored_versions import VERSIONS_FOLDER, is_in_use, kept_folder, kept_numbers, kept_versions

# The current version, and the one before it.
DEFAULT_VERSIONS_KEPT = 2
_HISTORY_FILE = Path(VERSIONS_FOLDER, "history.json")
# A smaller file is not worth sharing, and may be one that people edit in place.
_SHARED_FILE_BYTES = 100_000


class History(StoredModel):
    """What is remembered of one pipeline's name. Users have these files, so the keys must not change."""

    # The highest number that a version has had. It outlives that version, and the pipeline too.
    last_version: int = 0
    # Counting the current one.
    versions_kept: int = DEFAULT_VERSIONS_KEPT


_Histories = RootModel[dict[str, History]]


def read_history(repository: Path, name: str) -> History:
    """A pipeline that was exported only once has no entry in the file, so the versions on disk count too."""
    history = _read_histories(repository).get(name, History())
    history.last_version = max([history.last_version, *kept_numbers(repository, name)])
    if any((repository / model).exists() for model in model_names(name)):
        history.last_version = max(history.last_version, current_number(repository, name))
    return history


def write_history(repository: Path, name: str, history: History) -> None:
    histories = _Histories({**_read_histories(repository), name: history})
    path = repository / _HISTORY_FILE
    make_data_folder(repository)
    path.parent.mkdir(exist_ok=True)
    with path.with_suffix(".writing").open("w", encoding="utf-8") as file:
        print(histories.model_dump_json(indent=2), file=file, flush=True)
        os.fsync(file.fileno())
    os.replace(file.name, path)


def current_number(repository: Path, name: str) -> int:
    """The current version's number. If its manifest is damaged, this is a number that no kept version has."""
    with suppress(RepositoryError):
        return read_manifest(repository, name).version
    last = _read_histories(repository).get(name, History()).last_version
    return max(last, max(kept_numbers(repository, name), default=0) + 1)


def is_same_version(new: Path, repository: Path, name: str) -> bool:
    """Whether the pipeline in the folder `new` is the current one again, though perhaps with its files repaired."""
    try:
        manifests = [read_manifest(folder, name) for folder in (new, repository)]
    except RepositoryError:
        return False
    if _essentials(manifests[0]) != _essentials(manifests[1]):
        return False
    return _files_beside_models(new, name) == _files_beside_models(repository, name)


def share_unchanged_files(new: Path, repository: Path) -> None:
    """Makes each large file in `new` a hard link to the current version's, if the two are equal."""
    for path in list(new.rglob("*")):
        current, link = repository / path.relative_to(new), new / ".link"
        # A file system may have no hard links.
        with suppress(OSError):
            is_candidate = path.is_file() and path.stat().st_size >= _SHARED_FILE_BYTES and not path.samefile(current)
            if is_candidate and filecmp.cmp(path, current, shallow=False):
                os.link(current.resolve(), link)
                os.replace(link, path)


def delete_old_versions(repository: Path, name: str, versions_kept: int) -> None:
    """Deletes the versions past the limit, but none that a server is using.

    Damaged ones go first, then those that were rolled back, and then the oldest.
    """
    whole = sorted(kept_versions(repository, name), key=lambda version: version.was_rolled_back)
    folders = [version.folder for version in whole]
    folders += [kept_folder(repository, name, number) for number in kept_numbers(repository, name)]
    for folder in list(dict.fromkeys(folders))[versions_kept - 1 :]:
        if not is_in_use(folder, name):
            shutil.rmtree(folder, ignore_errors=True)


def _read_histories(repository: Path) -> dict[str, History]:
    try:
        return _Histories.model_validate_json((repository / _HISTORY_FILE).read_text("utf-8-sig")).root
    except (OSError, ValueError):
        return {}


def _essentials(manifest: Manifest) -> Manifest:
    """Leaves out what an export notes of its machine, which changes from day to day and changes no image."""
    return replace(manifest, version=0, memory=None, versions={})


def _files_beside_models(folder: Path, name: str) -> dict[Path, bytes]:
    """The contents of the files that the manifest has no checksum of, such as the tokenizers."""
    paths = [path for model in model_names(name, graphs=()) for path in (folder / model / "1").glob("[!.]*")]
    return {path.relative_to(folder): path.read_bytes() for path in paths if path.is_file() and path.name != "model.py"}
