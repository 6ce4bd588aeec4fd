"""Makes the repository's folder for all that is not a Triton model, such as kept versions and LoRAs."""

import shutil
from pathlib import Path

from ..pipeline.spec.manifest import DATA_FOLDER
from . import TEMPLATES


def make_data_folder(repository: Path) -> None:
    """Stock Triton won't start on a repository with a folder that isn't a model, so this one gets an empty model."""
    folder = repository / DATA_FOLDER
    (folder / "1").mkdir(parents=True, exist_ok=True)
    for file in ("1/model.py", "config.pbtxt"):
        shutil.copyfile(TEMPLATES / "placeholder" / file, folder / file)
