"""A model repository on disk: which pipelines it holds, and replacing one without ever breaking it.

A pipeline is built in a hidden staging folder. Renaming that folder's `new` to `complete` commits it.
Its models are then moved into place, and whoever next opens the repository finishes a move that was cut short.
"""

import fcntl
import os
import shutil
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..pipeline.spec.manifest import GRAPH_FOLDER, TOKENIZER_FILES, Manifest, model_name, model_names
from .errors import NewerFormatError, RepositoryError
from .manifest_file import MANIFEST_FILE, read_manifest

_STAGING = ".staging"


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
    if (repository / _STAGING / "complete").exists():
        with _locked(repository):
            _finish_replacing(repository)
    names = pipeline_names(repository)
    if not names:
        problem = "holds no pipeline" if repository.is_dir() else "does not exist"
        raise RepositoryError(
            f"The repository {repository} {problem}",
            fix="run `ops export` (try --model demo), or pass another --repository",
        )
    manifests = [read_manifest(repository, name) for name in names]
    for name, manifest in zip(names, manifests, strict=True):
        if manifest.name != name:
            raise RepositoryError(
                f"{repository / name} was exported as {manifest.name!r}",
                fix=f"rename it back, or export with --name {name}",
            )
        _check_whole(repository, manifest)
    return manifests


@contextmanager
def replacing_pipeline(repository: Path, name: str) -> Iterator[Path]:
    """Yields an empty folder. If the block ends well, the models written there replace the pipeline's."""
    is_new = not repository.exists()
    repository.mkdir(parents=True, exist_ok=True)
    staging = repository / _STAGING
    with _locked(repository):
        _finish_replacing(repository)
        taken = [model for model in model_names(name) if (repository / model).exists()]
        if taken and name not in pipeline_names(repository):
            raise RepositoryError(
                f"{repository / taken[0]} exists, and no manifest says that it is ours",
                fix="move it, or pass another --name",
            )
        try:
            (staging / "new").mkdir(parents=True)
            (staging / "old").mkdir()
            yield staging / "new"
            for model in taken:
                if not (staging / "new" / model).exists():
                    # An empty file in a model's place says that the pipeline no longer has it.
                    (staging / "new" / model).touch()
            _flush(staging / "new")
            with _interrupts_held():
                (staging / "new").rename(staging / "complete")
                _finish_replacing(repository)
        finally:
            if not (staging / "complete").exists():
                shutil.rmtree(staging, ignore_errors=True)
            if is_new:
                with suppress(OSError):
                    repository.rmdir()


@contextmanager
def changing_pipeline(repository: Path, name: str, without: tuple[str, ...]) -> Iterator[Path]:
    """As `replacing_pipeline`, but the folder starts with the pipeline's own files, except those in `without`."""
    with replacing_pipeline(repository, name) as staging:
        left_out = shutil.ignore_patterns(*without)
        for model in filter(lambda model: (repository / model).exists(), model_names(name)):
            # The ensemble's small files are copied, so they may be written to. A link would change the old pipeline.
            copy: Callable[[str, str], object] = shutil.copyfile if model == name else link_or_copy
            shutil.copytree(repository / model, staging / model, ignore=left_out, copy_function=copy)
        yield staging


def link_or_copy(source: str | Path, destination: str | Path) -> None:
    with suppress(OSError):
        return os.link(source, destination)
    shutil.copyfile(source, destination)


def _finish_replacing(repository: Path) -> None:
    """Moves a committed pipeline's models into place. It is safe to run again after being cut short."""
    staging = repository / _STAGING
    for model in sorted(staging.glob("complete/*")):
        if os.path.lexists(repository / model.name):
            (repository / model.name).rename(staging / "old" / model.name)
        if model.is_dir():
            model.rename(repository / model.name)
    if staging.exists():
        shutil.rmtree(staging)


def _check_whole(repository: Path, manifest: Manifest) -> None:
    models = model_names(manifest.name, manifest.compiled_graphs)
    sizes: dict[Path, int | None] = {repository / model / "config.pbtxt": None for model in models}
    for tokenizer in TOKENIZER_FILES[: len(manifest.architecture.text_widths)]:
        sizes[repository / model_name(manifest.name, "prepare") / tokenizer] = None
    for graph, record in manifest.graphs.items():
        folder = repository / model_name(manifest.name, graph) / GRAPH_FOLDER
        sizes.update({folder / file: facts["size"] for file, facts in record.files.items()})
    for component, weights in manifest.weights.items():
        folder = manifest.weights_folder(repository, component)
        sizes.update({folder / file: facts["size"] for file, facts in weights.files.items()})
    for path, size in sizes.items():
        if not path.is_file() or size not in (None, path.stat().st_size):
            raise RepositoryError(
                f"{path} is missing or incomplete", fix=f"copy it again, or run `ops export --name {manifest.name}`"
            )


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
