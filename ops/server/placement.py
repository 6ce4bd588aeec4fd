"""Chooses how each pipeline is run here, and shows Triton the configs that were chosen."""

from pathlib import Path

from ...export.target import STOCK_CONFIG, HardwareError, Placement, Report, config_path, target_of
from ...runtime.manifest import CPU_CONFIG, Manifest, model_names
from .installation import Triton


def place(manifest: Manifest, repository: Path, triton: Triton, allow_cpu: bool, warn: Report) -> Placement:
    try:
        return target_of(manifest).place(manifest, repository, triton.backends)
    except HardwareError as error:
        if not (allow_cpu and config_path(repository / manifest.name, CPU_CONFIG).exists()):
            raise
        warn(f"Warning: {manifest.name} runs on the CPU, many times slower. {str(error).rpartition('; ')[0]}.")
        return Placement(CPU_CONFIG, "ONNX Runtime on the CPU")


def link_pipeline(repository: Path, name: str, placement: Placement, models: Path) -> None:
    """Triton's own --model-config-name would make one choice for all the pipelines."""
    for model in model_names(name):
        (models / model).mkdir(parents=True)
        (models / model / "config.pbtxt").symlink_to(_config_file(repository / model, placement.config))
        for entry in (repository / model).iterdir():
            if entry.name not in ("config.pbtxt", "configs"):
                (models / model / entry.name).symlink_to(entry)


def _config_file(model_folder: Path, name: str) -> Path:
    named = config_path(model_folder, name)
    return named if named.exists() else config_path(model_folder, STOCK_CONFIG)
