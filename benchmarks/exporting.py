import shutil
import sys
import time
from pathlib import Path

from .memory import peak_of_command


def export_command(model: Path, repository: Path, *flags: str) -> list[str | Path]:
    return [Path(sys.executable).with_name("ops"), "export", *flags, "--model", model, "--repository", repository]


def measure_export(model: Path, repository: Path, *flags: str) -> tuple[float, float]:
    """The seconds and the peak GB of an export that can reuse nothing."""
    shutil.rmtree(repository, ignore_errors=True)
    start = time.monotonic()
    peak = peak_of_command(export_command(model, repository, *flags))
    return time.monotonic() - start, peak
