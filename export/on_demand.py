"""`ops serve --model M`: exports and builds whatever the repository lacks before it can serve M."""

import json
import shlex
import signal
import subprocess
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import click

from ..client.errors import SdtritonError
from ..client.fields import DEFAULT_NAME
from ..hardware.errors import HardwareError
from ..model_repository.errors import RepositoryError
from ..model_repository.repository import open_repository, pipeline_names
from ..ops.export import export
from ..ops.options import tell
from ..pipeline.spec.manifest import Manifest
from ..supervisor.placement import place_on_target
from .target import AUTO, target_of

# Those of export's flags that a first start may need. For the rest there is `ops export`.
_PASSED_ON = ("name", "target", "engine", "precision", "max_size", "gpu_memory")
EXPORT_OPTIONS = [option for option in export.params if option.name in _PASSED_ON]
# Beside the manifest. It goes when `ops export` replaces the pipeline.
_ORIGIN_FILE = "served-from.json"

# As they are typed, by flag.
Flags = dict[str, str]


@dataclass(frozen=True)
class Origin:
    """What `ops serve` exported a pipeline from. With no other flags behind it, it can be exported again."""

    # For a model on this disk, where two can have one name.
    digest: str | None
    flags: Flags


def typed_flags(context: click.Context, values: dict[str, Any]) -> Flags:
    """The export flags that the user gave. A default is no reason to export again."""
    flags = {}
    for option in EXPORT_OPTIONS:
        name = str(option.name)
        if context.get_parameter_source(name) != click.core.ParameterSource.DEFAULT:
            flags[option.opts[0]] = _as_typed(values[name])
    return flags


def ensure_exported(model: str, repository: Path, flags: Flags) -> str:
    """Returns the name of the pipeline that serves `model`. It never replaces another model's."""
    flags = dict(flags)
    wanted_name = flags.pop("--name", None)
    held = _held_pipelines(repository)
    candidates = [held[name] for name in held if wanted_name in (None, name)]
    matches = [manifest for manifest in candidates if _is_export_of(model, manifest, repository)]
    for manifest in matches:
        if not _unmet_flags(flags, manifest, repository):
            tell(f"{repository} already holds {manifest.source}, as {manifest.name}")
            _build_if_needed(manifest, repository)
            return manifest.name

    name = wanted_name or DEFAULT_NAME
    if matches:
        name = matches[0].name
    command = ["export", "--model", model, "--name", name, "--repository", str(repository)]
    command += [word for flag in flags.items() for word in flag]
    if matches:
        unmet = _unmet_flags(flags, matches[0], repository)
        if not _read_origin(repository, name):
            raise SdtritonError(
                f"{repository} holds {matches[0].source} as {name}, but not with {unmet}.\n"
                f"Leave that out, or run `ops {shlex.join(command)}` with any other flags that you gave before."
            )
        tell(f"Exporting {name} again, for {unmet}")
    elif name in held:
        raise SdtritonError(
            f"{repository} holds another model as {name}: {held[name].source}.\n"
            f"To keep it, pass another --name or --repository; to replace it, run `ops {shlex.join(command)}`."
        )
    _run_ops(command)
    origin = Origin(_digest(model), flags)
    (repository / name / _ORIGIN_FILE).write_text(json.dumps(asdict(origin)), encoding="utf-8")
    return name


def _held_pipelines(repository: Path) -> dict[str, Manifest]:
    try:
        return {manifest.name: manifest for manifest in open_repository(repository)}
    except RepositoryError:
        if pipeline_names(repository):
            raise
        return {}


def _is_export_of(model: str, manifest: Manifest, repository: Path) -> bool:
    if not _is_on_disk(model):
        return manifest.source == model
    path = Path(model).expanduser()
    if path.is_dir():
        path = path.resolve()
    if manifest.source != path.name:
        return False
    origin = _read_origin(repository, manifest.name)
    return not origin or origin.digest == _digest(model)


def _is_on_disk(model: str) -> bool:
    return model != "demo" and Path(model).expanduser().exists()


def _digest(model: str) -> str | None:
    from .sources import open_source
    from .sources.source import sha256_once

    if not _is_on_disk(model):
        return None
    path = Path(model).expanduser()
    if path.is_file():
        return sha256_once(path)
    source = open_source(model)
    return " ".join(source.digest(part) for part in sorted(source.parts))


def _unmet_flags(flags: Flags, manifest: Manifest, repository: Path) -> str:
    """Those that the pipeline neither has, nor was asked for when its export had to settle for less."""
    has = {
        "--target": manifest.target,
        "--engine": manifest.engine,
        "--precision": manifest.precision,
        "--max-size": _as_typed((manifest.limits.max_width, manifest.limits.max_height)),
    }
    budget = flags.get("--gpu-memory")
    if budget and manifest.memory and 0 < manifest.memory.gpu_bytes <= float(budget) * 1e9:
        has["--gpu-memory"] = budget
    asked: Flags = {}
    if origin := _read_origin(repository, manifest.name):
        asked = origin.flags
    return " ".join(
        f"{flag} {value}" for flag, value in flags.items() if value not in (AUTO, has.get(flag), asked.get(flag))
    )


def _read_origin(repository: Path, name: str) -> Origin | None:
    try:
        return Origin(**json.loads((repository / name / _ORIGIN_FILE).read_text(encoding="utf-8")))
    except (OSError, ValueError, TypeError):
        return None


def _as_typed(value: object) -> str:
    if isinstance(value, tuple):
        return "x".join(map(str, value))
    return str(value)


def _build_if_needed(manifest: Manifest, repository: Path) -> None:
    """After `--defer-build`, or a change of GPU or TensorRT."""
    target = target_of(manifest)
    if not target.has_build:
        return
    try:
        target.require_builder(manifest.engine, manifest.precision)
    except HardwareError:
        # The server says what is missing, or honours --allow-cpu.
        return
    try:
        place_on_target(manifest, repository)
    except HardwareError:
        _run_ops(["build", "--name", manifest.name, "--repository", str(repository)])


def _run_ops(arguments: list[str]) -> None:
    """In a process of its own: this one lives on, and would keep gigabytes of host memory and a CUDA context."""
    command = [sys.executable, "-P", "-m", "sdtriton.ops", *arguments]
    # Its result is only advice to run `ops serve`. In its own session it hears of Ctrl-C once, from us.
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True) as process:
        try:
            status = process.wait()
        except KeyboardInterrupt:
            process.terminate()
            status = process.wait() or 1
    if status < 0:
        raise SdtritonError(f"The {arguments[0]} was ended by {signal.Signals(-status).name}; check for memory (dmesg)")
    if status:
        # It has said why.
        raise click.exceptions.Exit(status)
