"""The model `<name>_stream`: runs the ensemble, and sends progress meanwhile. Closing the stream cancels the job."""

import asyncio
import json
import time
import uuid
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from ...client.errors import PipelineNotFoundError, Reason, ServerConnectionError, retry_later_error
from ...client.progress import ProgressThrottle
from ...client.schemas import JobState
from ...pipeline.spec.graph_inputs import Arrays
from ..state.job_progress import ProgressReader
from .model import AsyncModel, ModelRequest
from .responses import column, to_tensors

_POLL_SECONDS = 0.05
# Until the first progress has been sent, so that the caller soon hears that it was admitted.
_FIRST_POLL_SECONDS = 0.01


class Stream(AsyncModel):
    """It is a model of its own because it is decoupled, and Triton refuses plain requests to a decoupled model."""

    def load(self) -> None:
        self.start_task(self.own_server.warm_up())
        self._reader = ProgressReader(self.queues)
        self._read_at = 0.0

    async def handle(self, request: ModelRequest) -> Arrays:
        job_id = uuid.uuid4().hex.encode()
        if "job_id" in request.inputs and request.inputs["job_id"][0, 0]:
            job_id = request.inputs["job_id"][0, 0]
        inputs = {**request.inputs, "job_id": column([job_id])}
        call = asyncio.ensure_future(self.own_server.infer(self.manifest.name, inputs))
        await self._send_progress_until_done(call, job_id.decode(errors="replace"), request.sender)
        try:
            outputs = await call
        except (PipelineNotFoundError, ServerConnectionError) as error:
            raise retry_later_error(
                f"the pipeline {self.manifest.name} is not being served", Reason.UNLOADED
            ) from error
        return {"progress": _as_tensor(JobState(job_id=job_id.decode(), state="done")), **outputs}

    async def _send_progress_until_done(self, call: "asyncio.Future[Arrays]", job_id: str, sender: Any) -> None:
        # If the id is another request's, this one is about to be rejected, and must not touch that one.
        belongs_to_another = "step" in self._progress_of(job_id)
        throttle, interval = ProgressThrottle(), _FIRST_POLL_SECONDS
        while True:
            done, _ = await asyncio.wait([call], timeout=interval)
            if done:
                return
            progress = self._progress_of(job_id)
            if belongs_to_another:
                belongs_to_another = "step" in progress
            elif sender.is_cancelled():
                # Again each time round, since the job may not have been admitted yet.
                self.queues[0].cancel(job_id)
            elif "step" in progress and throttle.should_send(progress):
                sender.send(pb_utils.InferenceResponse(to_tensors({"progress": _as_tensor(progress)})))
                interval = _POLL_SECONDS

    def _progress_of(self, job_id: str) -> JobState:
        """All the open streams share one reading of the queues."""
        if time.monotonic() > self._read_at + _POLL_SECONDS:
            self._reader = ProgressReader(self.queues)
            self._read_at = time.monotonic()
        return self._reader.progress_of(job_id)


def _as_tensor(progress: JobState) -> np.ndarray:
    return column([json.dumps(progress).encode()])
