"""Where each version of a pipeline lies on disk, whether its files are whole, and whether a server is using it.

The current version is at the top of the repository, where stock Triton finds it. Each other one that is kept is in
`.sdtriton/versions/<name>/<number>/`, laid out as a repository of its own.
"""

import fcntl
import os
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from ..pipeline.spec.manifest import DATA_FOLDER, GRAPH_FOLDER, TOKENIZER_FILES, Manifest, model_name, model_names
from .errors import RepositoryError
from .manifest_file import MANIFEST_FILE, read_manifest

VERSIONS_FOLDER = DATA_FOLDER / "versions"
# An empty file in a kept version's folder. A rollback has left that version, so the next one passes over it.
ROLLED_BACK_FILE = ".rolled-back"
# Within the ensemble's folder. A server holds a shared lock on it, which works through a read-only mount, follows the
# file when its version is moved, and ends with the server's process.
IN_USE_FILE = Path("1/.keep")


class StoredVersion(NamedTuple):
    """One version of a pipeline."""

    manifest: Manifest
    # The folder that holds its Triton models: the repository itself, for the current version.
    folder: Path

    @property
    def number(self) -> int:
        return self.manifest.version

    @property
    def was_rolled_back(self) -> bool:
        return (self.folder / ROLLED_BACK_FILE).exists()


def kept_folder(repository: Path, name: str, number: int) -> Path:
    return repository / VERSIONS_FOLDER / name / str(number)


def kept_numbers(repository: Path, name: str) -> list[int]:
    """The numbers of the versions that are kept beside the current one, damaged ones too. The newest is first."""
    folders = (repository / VERSIONS_FOLDER / name).glob("*")
    return sorted((int(folder.name) for folder in folders if folder.name.isdecimal()), reverse=True)


def kept_versions(repository: Path, name: str) -> list[StoredVersion]:
    """The kept versions that are whole. The newest is first."""
    versions = []
    for number in kept_numbers(repository, name):
        with suppress(RepositoryError):
            versions.append(read_version(kept_folder(repository, name, number), name))
    return versions


def every_kept_version(repository: Path) -> list[StoredVersion]:
    """As `kept_versions`, for all the repository's pipelines."""
    names = sorted(folder.name for folder in (repository / VERSIONS_FOLDER).glob("*/"))
    return [version for name in names for version in kept_versions(repository, name)]


def read_version(folder: Path, name: str) -> StoredVersion:
    """Reads the pipeline in this folder. Raises RepositoryError unless its files are all there."""
    manifest = read_manifest(folder, name)
    if manifest.name != name:
        raise RepositoryError(
            f"{folder / name} was exported as {manifest.name!r}", fix=f"rename it back, or export with --name {name}"
        )
    _check_whole(folder, manifest)
    return StoredVersion(manifest, folder)


def mark_in_use(folder: Path, name: str) -> ExitStack:
    """Keeps exports from deleting the version in this folder, until the result is closed."""
    closing = ExitStack()
    # Some network file systems have no locks, and a server must run there too.
    with suppress(OSError):
        fcntl.flock(closing.enter_context(_lock_file(folder, name).open("rb")), fcntl.LOCK_SH)
    return closing


def is_in_use(folder: Path, name: str) -> bool:
    """Whether a server is serving the version in this folder, or is loading it."""
    path = _lock_file(folder, name)
    # NFS gives an exclusive lock only on a file that is open for writing.
    mode = "r+b" if os.access(path, os.W_OK) else "rb"
    with suppress(OSError), path.open(mode) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _lock_file(folder: Path, name: str) -> Path:
    if (folder / name / IN_USE_FILE).exists():
        return folder / name / IN_USE_FILE
    # Some ways of copying drop hidden files.
    return folder / name / MANIFEST_FILE


def _check_whole(repository: Path, manifest: Manifest) -> None:
    models = model_names(manifest.name, manifest.compiled_graphs)
    sizes: dict[Path, int | None] = {repository / model / "config.pbtxt": None for model in models}
    for tokenizer in TOKENIZER_FILES[: len(manifest.architecture.prompt_formats)]:
        sizes[repository / model_name(manifest.name, "prepare") / tokenizer] = None
    for graph, record in manifest.graphs.items():
        folder = repository / model_name(manifest.name, graph) / GRAPH_FOLDER
        sizes.update({folder / file: facts["size"] for file, facts in record.files.items()})
    for component, weights in manifest.weights.items():
        folder = manifest.weights_folder(repository, component)
        sizes.update({folder / file: facts["size"] for file, facts in weights.files.items()})
    if manifest.preview_decoder:
        file = manifest.preview_decoder_file(repository)
        sizes[file] = manifest.preview_decoder.files[file.name]["size"]
    for path, size in sizes.items():
        if not path.is_file() or size not in (None, path.stat().st_size):
            raise RepositoryError(
                f"{path} is missing or incomplete", fix=f"copy it again, or run `ops export --name {manifest.name}`"
            )
