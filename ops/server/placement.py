"""Chooses how each pipeline is run here, and shows Triton the configs that were chosen."""

import os
from pathlib import Path

from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from ...export.target import STOCK_CONFIG, HardwareError, Placement, Report, config_path, target_of
from ...pipeline.spec.manifest import CPU_CONFIG, PROFILE_FILE, Manifest, RepositoryError, model_name, split_model_name
from .installation import Triton


def place(manifest: Manifest, repository: Path, triton: Triton, allow_cpu: bool, warn: Report) -> Placement:
    try:
        return target_of(manifest).place(manifest, repository, triton.backends)
    except HardwareError as error:
        if not (allow_cpu and config_path(repository / manifest.name, CPU_CONFIG).exists()):
            raise
        warn(f"Warning: {manifest.name} runs on the CPU, many times slower. {str(error).rpartition('; ')[0]}.")
        return Placement(CPU_CONFIG, "ONNX Runtime on the CPU")


def runs_on_gpu(manifest: Manifest, placement: Placement) -> bool:
    return manifest.target != "cpu" and placement.config != CPU_CONFIG


def link_parts(
    repository: Path, name: str, parts: tuple[str, ...], placement: Placement, models: Path, generation: str
) -> None:
    """Triton's own --model-config-name would make one choice for all the pipelines."""
    for part in parts:
        source = repository / model_name(name, part)
        config = _read_config(source, placement)
        config.name = model_name(name, part, generation)
        _link_model(source, config, models)


def link_ensemble(repository: Path, name: str, placement: Placement, models: Path, generation: str) -> None:
    config = _read_config(repository / name, placement)
    for step in config.ensemble_scheduling.step:
        step.model_name = model_name(name, split_model_name(step.model_name)[1], generation)
    _link_model(repository / name, config, models)


def _link_model(source: Path, config: ModelConfig, models: Path) -> None:
    folder = models / config.name
    (folder / "1").mkdir(parents=True, exist_ok=True)
    (folder / "config.pbtxt").write_text(text_format.MessageToString(config))
    # A file, so that Python writes no cache. Triton would take that for a change, and load the model again.
    (folder / "1/__pycache__").touch()
    for entry in (*source.iterdir(), *(source / "1").glob("*")):
        link = folder / entry.relative_to(source)
        # Triton fails on a link that leads nowhere, and a profile may be removed while it runs.
        if entry.name not in ("configs", PROFILE_FILE) and not os.path.lexists(link):
            link.symlink_to(entry)


def _read_config(model_folder: Path, placement: Placement) -> ModelConfig:
    named = config_path(model_folder, placement.config)
    path = named if named.exists() else config_path(model_folder, STOCK_CONFIG)
    try:
        return text_format.Parse(path.read_text(encoding="utf-8"), ModelConfig())
    except (text_format.ParseError, UnicodeDecodeError) as error:
        raise RepositoryError(f"{path} can't be read ({str(error)[:200]}); mend it, or export again") from error
