"""Decides what `ops serve --model M` must export or build before it can serve M."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ..client.errors import SdtritonError
from ..client.fields import DEFAULT_NAME
from ..client.reporting import Report
from ..hardware.errors import HardwareError
from ..model_repository.errors import RepositoryError
from ..model_repository.repository import open_repository, pipeline_names
from ..pipeline.spec.manifest import DEMO_MODELS, Manifest
from .output.origin_file import StoredOrigin, read_origin, write_origin
from .target import AUTO, target_of

# Export flags with their values as the user typed them, such as {"--max-size": "96x96"}.
Flags = dict[str, str]


@dataclass(frozen=True)
class OnDemandExporter:
    """Makes a repository ready to serve a model. It never replaces another model's pipeline."""

    repository: Path
    # Runs the `ops` command that has these arguments.
    run_ops: Callable[[list[str]], None]
    # Takes a manifest and its repository, and raises HardwareError if the pipeline can't run here as it is.
    check_runnable: Callable[[Manifest, Path], object]
    report: Report

    def ensure_exported(self, model: str, flags: Flags) -> str:
        """Exports or builds `model` if necessary, and returns the name of the pipeline that serves it."""
        flags = dict(flags)
        requested_name = flags.pop("--name", None)
        existing = _existing_pipelines(self.repository)
        candidates = [manifest for name, manifest in existing.items() if requested_name in (None, name)]
        matches = [manifest for manifest in candidates if _is_export_of(model, manifest, self.repository)]
        for manifest in matches:
            if not _unmet_flags(flags, manifest, self.repository):
                self.report(f"{self.repository} already holds {manifest.source}, as {manifest.name}")
                self._build_if_needed(manifest)
                return manifest.name
        if matches:
            self._export_again(model, matches[0], flags)
            return matches[0].name

        name = requested_name or DEFAULT_NAME
        if name in existing:
            command = shlex.join(self._export_arguments(model, name, flags))
            raise SdtritonError(
                f"{self.repository} holds another model as {name}: {existing[name].source}.\n"
                f"To keep it, pass another --name or --repository; to replace it, run `ops {command}`."
            )
        self._export(model, name, flags)
        return name

    def _export_again(self, model: str, manifest: Manifest, flags: Flags) -> None:
        """Exports a pipeline with other flags, unless `ops export` made it: the flags that it had then are unknown."""
        unmet = _unmet_flags(flags, manifest, self.repository)
        if not read_origin(self.repository, manifest.name):
            command = shlex.join(self._export_arguments(model, manifest.name, flags))
            raise SdtritonError(
                f"{self.repository} holds {manifest.source} as {manifest.name}, but not with {unmet}.\n"
                f"Leave that out, or run `ops {command}` with any other flags that you gave before."
            )
        self.report(f"Exporting {manifest.name} again, for {unmet}")
        self._export(model, manifest.name, flags)

    def _export(self, model: str, name: str, flags: Flags) -> None:
        self.run_ops(self._export_arguments(model, name, flags))
        write_origin(StoredOrigin(digest=_digest(model), flags=flags), self.repository, name)

    def _export_arguments(self, model: str, name: str, flags: Flags) -> list[str]:
        arguments = ["export", "--model", model, "--name", name, "--repository", str(self.repository)]
        for flag, value in flags.items():
            arguments += [flag, value]
        return arguments

    def _build_if_needed(self, manifest: Manifest) -> None:
        """Builds the engines if they are missing, as after `--defer-build`, or are for another GPU or TensorRT."""
        target = target_of(manifest)
        if not target.has_build:
            return
        try:
            target.require_builder(manifest.engine, manifest.precision)
        except HardwareError:
            # The server will say what is missing, or honour --allow-cpu.
            return
        try:
            self.check_runnable(manifest, self.repository)
        except HardwareError:
            self.run_ops(["build", "--name", manifest.name, "--repository", str(self.repository)])


def _existing_pipelines(repository: Path) -> dict[str, Manifest]:
    try:
        return {manifest.name: manifest for manifest in open_repository(repository)}
    except RepositoryError:
        if pipeline_names(repository):
            raise
        return {}


def _is_export_of(model: str, manifest: Manifest, repository: Path) -> bool:
    """Tells whether the pipeline was exported from `model`, by its name and, if one is recorded, its checksum."""
    if not _is_on_disk(model):
        return manifest.source == model
    path = Path(model).expanduser()
    if path.is_dir():
        path = path.resolve()
    if manifest.source != path.name:
        return False
    origin = read_origin(repository, manifest.name)
    return not origin or origin.digest == _digest(model)


def _is_on_disk(model: str) -> bool:
    return model not in DEMO_MODELS and Path(model).expanduser().exists()


def _digest(model: str) -> str | None:
    """Returns a checksum of a model that is on this disk, and None for any other."""
    from .checksums import cached_sha256
    from .sources import open_source

    if not _is_on_disk(model):
        return None
    path = Path(model).expanduser()
    if path.is_file():
        return cached_sha256(path)
    source = open_source(model)
    return " ".join(source.digest(name) for name in sorted(source.components))


def _unmet_flags(flags: Flags, manifest: Manifest, repository: Path) -> str:
    """Returns, as text, the flags that the pipeline doesn't satisfy.

    A flag that its export was given counts as satisfied, even if that export had to settle for less.
    """
    actual = {
        "--target": manifest.target,
        "--engine": manifest.engine,
        "--precision": manifest.precision,
        "--max-size": f"{manifest.limits.max_width}x{manifest.limits.max_height}",
    }
    budget = flags.get("--gpu-memory")
    if budget and manifest.memory and 0 < manifest.memory.gpu_bytes <= float(budget) * 1e9:
        actual["--gpu-memory"] = budget
    requested_before: Flags = {}
    if origin := read_origin(repository, manifest.name):
        requested_before = origin.flags
    return " ".join(
        f"{flag} {value}"
        for flag, value in flags.items()
        if value not in (AUTO, actual.get(flag), requested_before.get(flag))
    )
