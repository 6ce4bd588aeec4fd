"""What the image is built from. It comes from the installed package, so no checkout is needed."""

import shutil
from pathlib import Path

from ...client.files.cache import cache_folder

# Links, in a checkout, to the files of the same names at its root. A wheel holds copies.
FILES = Path(__file__).parent / "files"
_PACKAGE = Path(__file__).parents[2]
_FOLDERS = (
    "client",
    "deployment",
    "export",
    "gateway",
    "hardware",
    "model_repository",
    "ops",
    "pipeline",
    "runtime",
    "supervisor",
    "tuning",
)


def context_folder() -> Path:
    return cache_folder() / "image"


def write_context(context: Path) -> None:
    shutil.rmtree(context, ignore_errors=True)
    leave_out = shutil.ignore_patterns("__pycache__")
    shutil.copytree(FILES, context, ignore=leave_out)
    for folder in _FOLDERS:
        shutil.copytree(_PACKAGE / folder, context / folder, ignore=leave_out)
