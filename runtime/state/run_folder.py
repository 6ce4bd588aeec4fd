"""The folder that one Triton's processes share."""

import os
import stat
import tempfile
from pathlib import Path

import psutil

from ...client.errors import ServerError

RUN_FOLDER_VARIABLE = "SDTRITON_RUN_FOLDER"
# What `ops serve` shows to its own model in Triton, to have other models loaded.
CONTROL_KEY_VARIABLE = "SDTRITON_CONTROL_KEY"
# Where the models can call their own Triton.
TRITON_URL_VARIABLE = "SDTRITON_TRITON_URL"
# A link in that folder to the repository, for the workers that `ops serve` starts.
REPOSITORY_LINK = "repository"


def find_run_folder() -> Path:
    """From inside one of its models. `ops serve` names it; a Triton started by hand gets one named after itself."""
    if named := os.environ.get(RUN_FOLDER_VARIABLE):
        return Path(named)
    triton = psutil.Process(os.getppid())
    folder = Path(tempfile.gettempdir(), f"sdtriton-{triton.pid}-{triton.create_time():.0f}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode):
        raise ServerError(f"{folder} is another user's; start Triton again")
    return folder
