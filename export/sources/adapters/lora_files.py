"""Finds the LoRA files in a folder that a trainer wrote."""

from pathlib import Path

from ...errors import ExportError
from ..source import TEXT_ENCODERS
from ..weight_files import find_files

# diffusers' name and PEFT's, and then their pickles.
_USUAL_NAMES = (
    "pytorch_lora_weights.safetensors",
    "adapter_model.safetensors",
    "pytorch_lora_weights.bin",
    "adapter_model.bin",
)


def find_lora_files(path: Path) -> list[Path]:
    """Returns the files that one LoRA is made of: the file itself, or those in the folder."""
    if not path.is_dir():
        return [path]
    if usual := _usual_file(path):
        return [usual]
    # PEFT saves one model's adapter at a time, so its trainers make a folder for each.
    if by_component := [file for name in ("unet", "transformer", *TEXT_ENCODERS) if (file := _usual_file(path / name))]:
        return by_component
    files = find_files(path, "*.safetensors")
    if len(files) != 1:
        raise ExportError(f"{path} has neither {_USUAL_NAMES[0]} nor {_USUAL_NAMES[1]}; give the file itself")
    return files


def _usual_file(folder: Path) -> Path | None:
    return next((folder / name for name in _USUAL_NAMES if (folder / name).is_file()), None)
