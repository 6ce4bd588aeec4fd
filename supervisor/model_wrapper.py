"""Puts `model_repository/guarded` around a model, and reads what that wrapper reports from inside Triton."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

from ..model_repository import TEMPLATES


class ModelProcess(NamedTuple):
    """The process that runs a Python model, as it describes itself. Triton calls it a stub."""

    pid: int
    # Where its health flag is. They are checked before use, since Triton doesn't document them.
    shared_memory_region: str
    control_offset: str


def wrap_model(model_folder: Path) -> None:
    (model_folder / "1/model.py").rename(model_folder / "1/inner.py")
    shutil.copyfile(TEMPLATES / "guarded/1/model.py", model_folder / "1/model.py")
    # A file, so that Python writes no cache. Triton would take that for a change, and load the model again.
    shutil.rmtree(model_folder / "1/__pycache__", ignore_errors=True)
    (model_folder / "1/__pycache__").touch()


def read_model_process(run_folder: Path, model: str) -> ModelProcess | None:
    """Returns None for a model that has no process: an ensemble, or one that has not been loaded."""
    try:
        return ModelProcess(**json.loads((run_folder / f"{model}.process").read_text("utf-8")))
    except FileNotFoundError:
        return None


def read_load_failure(run_folder: Path, model: str = "*") -> str | None:
    """Returns why this model failed to load, or by default why any did."""
    for report in sorted(run_folder.glob(f"{model}.failed")):
        return report.read_text("utf-8").partition("\n")[0][:300]
    return None


def forget_reports(run_folder: Path, model: str) -> None:
    """Call it once a model is unloaded, since its name may be used again."""
    for suffix in (".process", ".failed"):
        (run_folder / f"{model}{suffix}").unlink(missing_ok=True)
