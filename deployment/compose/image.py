"""Assembles the Docker image's build context from the installed package, so that no checkout is needed."""

import shutil
from pathlib import Path

from ...client.files.cache import cache_folder

# In a checkout, this folder holds links to the files of the same names at the root. In a wheel, it holds copies.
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
    """Replaces the folder with the package's source, and the files that build and install it."""
    shutil.rmtree(context, ignore_errors=True)
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(FILES, context, ignore=ignore)
    for folder in _FOLDERS:
        shutil.copytree(_PACKAGE / folder, context / folder, ignore=ignore)
