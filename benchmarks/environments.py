"""Installs a peer into an environment of its own."""

import subprocess
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from sdtriton.ops.options import print_progress


def as_installed_here(*names: str) -> list[str]:
    """Pins these packages to this environment's versions. All of constraints.txt would clash with a peer's own."""
    return [f"{name}=={version(name).partition('+')[0]}" for name in names]


def install(name: str, packages: list[str], folder: Path, without: Sequence[str] = ()) -> Path:
    """Returns the folder of its programs."""
    venv = folder.resolve() / name.lower()
    if not (venv / "installed").exists():
        print_progress(f"Installing {name} into {venv}")
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        pip = [f"{venv}/bin/python", "-m", "pip", "--quiet"]
        subprocess.run([*pip, "install", *packages], check=True)
        if without:
            subprocess.run([*pip, "uninstall", "--yes", *without], check=True)
        (venv / "installed").touch()
    return venv / "bin"
