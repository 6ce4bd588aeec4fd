"""Installs a peer into an environment of its own."""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from sdtriton.ops.options import print_progress

_CONSTRAINTS = Path(__file__).parents[1] / "constraints.txt"


def install(
    name: str, packages: list[str], folder: Path, constrained: bool = True, without: Sequence[str] = ()
) -> Path:
    """Returns the folder of its programs. `constrained` holds it to the versions that sdtriton is checked against."""
    venv = folder.resolve() / name.lower()
    if not (venv / "installed").exists():
        print_progress(f"Installing {name} into {venv}")
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        pip = [f"{venv}/bin/python", "-m", "pip", "--quiet"]
        subprocess.run([*pip, "install", *[f"--constraint={_CONSTRAINTS}"] * constrained, *packages], check=True)
        if without:
            subprocess.run([*pip, "uninstall", "--yes", *without], check=True)
        (venv / "installed").touch()
    return venv / "bin"
