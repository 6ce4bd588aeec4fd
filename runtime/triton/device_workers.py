"""The model that `ops serve` adds for each device. It runs every pipeline's `denoise` stage there, in one process.

So a GPU has one CUDA context, and pipelines that have the same graph hold it once.
"""

import asyncio
import json

from ...client.errors import Reason, ServerError
from ...pipeline.engines.device import open_device
from ...pipeline.engines.shared_engines import SharedEngines
from ...pipeline.request.job import Job
from ...pipeline.spec.graph_inputs import Arrays
from ..state.device_queue import StoppedError
from ..state.run_folder import DEVICE_PARAMETER, STAGES_PARAMETER, HostedStage
from .denoise import Denoise
from .model import EventLoopModel, ModelRequest
from .responses import log_error
from .server import require_control_key
from .stage import CALIBRATE


class DeviceWorkers(EventLoopModel):
    """It starts with the stages that its config lists. The supervisor loads and unloads others, with its key."""

    def load(self) -> None:
        self._engines = SharedEngines(open_device(self.config_parameters[DEVICE_PARAMETER]))
        # By pipeline and reload id.
        self._stages: dict[tuple[str, str], Denoise] = {}
        for fields in json.loads(self.config_parameters[STAGES_PARAMETER]):
            hosted = HostedStage(*fields)
            stage = self._stages[hosted.pipeline, hosted.reload_id] = Denoise()
            stage.load_within(self, hosted, self._engines)

    async def handle(self, request: ModelRequest) -> Arrays:
        if "job" not in request.inputs:
            return await self._control(request.inputs)
        if request.inputs["job"][0, 0] == CALIBRATE:
            await self._calibrate()
            return request.inputs
        # The queue knows whose request it is, unless it has been dropped from there.
        owner = self.state.requests.owner(Job.unpack(request.inputs["job"][0, 0]).request_id)
        if owner is None or owner not in self._stages:
            raise StoppedError(Reason.CANCELLED)
        return await self._stages[owner].handle(request)

    async def close(self) -> None:
        for stage in self._stages.values():
            await stage.shut_down()

    def is_stuck(self) -> bool:
        return any(stage.is_stuck() for stage in self._stages.values())

    async def _calibrate(self) -> None:
        """Times the pipelines that have not been timed: one at a time, or each would time the others."""
        for stage in list(self._stages.values()):
            try:
                await stage.start_step_loop()
            except Exception as error:
                log_error(error)
                raise ServerError(f"{stage.manifest.name} could not be timed: {error}") from None

    async def _control(self, inputs: Arrays) -> Arrays:
        require_control_key(inputs)
        hosted = HostedStage(*json.loads(inputs["model"][0, 0]))
        if inputs["action"][0, 0] == b"unload":
            await self._remove(hosted)
            await asyncio.to_thread(self._engines.free_unused)
        elif failure := await self._add(hosted):
            await asyncio.to_thread(self._engines.free_unused)
            raise ServerError(failure)
        return {"job": inputs["model"]}

    async def _add(self, hosted: HostedStage) -> str | None:
        """Returns why it failed, if it did, as text. The error itself would keep the stage's engines in memory."""
        stage = Denoise()
        try:
            # On a thread, so that the other pipelines go on meanwhile.
            await asyncio.to_thread(stage.load_within, self, hosted, self._engines)
        except Exception as error:
            log_error(error)
            await stage.shut_down()
            return f"{hosted.name} failed with {type(error).__name__}: {error}"
        self._stages[hosted.pipeline, hosted.reload_id] = stage
        return None

    async def _remove(self, hosted: HostedStage) -> None:
        if stage := self._stages.pop((hosted.pipeline, hosted.reload_id), None):
            await stage.shut_down()
