"""The temporary folder that one Triton's processes share, and the variables that the supervisor gives them."""

import os
import stat
import tempfile
from pathlib import Path

import psutil

from ...client.errors import ServerError

RUN_FOLDER_VARIABLE = "SDTRITON_RUN_FOLDER"
# The key that the supervisor shows to the model `_server`, to have other models loaded.
CONTROL_KEY_VARIABLE = "SDTRITON_CONTROL_KEY"
# Where the models can call their own Triton.
TRITON_URL_VARIABLE = "SDTRITON_TRITON_URL"
# A link in that folder to the repository, for the workers that `ops serve` starts.
REPOSITORY_LINK = "repository"


def find_run_folder() -> Path:
    """Call it inside a model. The supervisor names the folder; a Triton started by hand gets one named after it."""
    if named := os.environ.get(RUN_FOLDER_VARIABLE):
        return Path(named)
    triton = psutil.Process(os.getppid())
    folder = Path(tempfile.gettempdir(), f"sdtriton-{triton.pid}-{triton.create_time():.0f}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode):
        raise ServerError(f"{folder} is another user's; start Triton again")
    return folder
