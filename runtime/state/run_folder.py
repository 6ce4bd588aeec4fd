"""The temporary folder that one Triton's processes share, and what else the supervisor tells them."""

import os
import stat
import tempfile
from pathlib import Path
from typing import NamedTuple

import psutil

from ...client.errors import ServerError
from ...pipeline.spec.manifest import model_name, worker_parts

RUN_FOLDER_VARIABLE = "SDTRITON_RUN_FOLDER"
# The key that the supervisor shows to the model `_server`, to have other models loaded.
CONTROL_KEY_VARIABLE = "SDTRITON_CONTROL_KEY"
# Where the models can call their own Triton.
TRITON_URL_VARIABLE = "SDTRITON_TRITON_URL"
# A link in that folder to the repository.
REPOSITORY_LINK = "repository"
# Parameters in the config of a device's model: the device, and as JSON, the HostedStages that it starts with.
DEVICE_PARAMETER, STAGES_PARAMETER = "device", "stages"


class HostedStage(NamedTuple):
    """A pipeline's `denoise` stage on one device, as the supervisor describes it to that device's model."""

    pipeline: str
    reload_id: str
    # All the pipeline's devices, and which of them this stage is for.
    devices: list[str]
    number: int
    # The folder that holds the models of the version to serve, relative to the repository.
    folder: str

    @property
    def name(self) -> str:
        return model_name(self.pipeline, worker_parts(len(self.devices))[self.number], self.reload_id)


def device_model_name(device: str) -> str:
    """The Triton model that runs all the workers on a device, such as `_workers-cuda0`. No pipeline can be named so."""
    return f"_workers-{device.replace(':', '')}"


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
