"""The model `<name>_stream`: runs the ensemble, and streams its progress and previews. Closing that cancels it."""

import asyncio
import base64
import json
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, cast

import numpy as np
import triton_python_backend_utils as pb_utils

from ...client.caller import CALLER_PARAMETER, Caller
from ...client.errors import PipelineNotFoundError, Reason, ServerConnectionError, retry_later_error
from ...client.fields import AGE_PARAMETER, GROUP_PARAMETER
from ...client.progress import ProgressThrottle, progress_at
from ...client.result import Preview
from ...client.schemas import JobProgress, JobState
from ...pipeline.spec.graph_inputs import Arrays
from ..state.job_progress import ProgressReader
from ..state.preview_table import CHANNEL_PARAMETER
from .model import AsyncModel, ModelRequest
from .responses import column, to_tensors

_POLL_SECONDS = 0.05
# Until the first progress has been sent, so that the caller soon hears that it was admitted.
_FIRST_POLL_SECONDS = 0.01
# What a gateway says of a request.
_PARAMETERS_PASSED_ON = (CALLER_PARAMETER, GROUP_PARAMETER, AGE_PARAMETER)


class _Job(NamedTuple):
    id: str
    # Each API key has job ids of its own.
    key: str


class Stream(AsyncModel):
    """It is a model of its own because it is decoupled, and Triton refuses plain requests to a decoupled model."""

    def load(self) -> None:
        self.start_task(self.own_server.warm_up())
        self._reader = ProgressReader(self.queues)
        self._read_at = 0.0

    async def handle(self, request: ModelRequest) -> Arrays:
        job_id = _first(request.inputs, "job_id") or uuid.uuid4().hex.encode()
        inputs = {**request.inputs, "job_id": column([job_id])}
        given = json.loads(request.parameters)
        parameters = {name: given[name] for name in _PARAMETERS_PASSED_ON if name in given}
        job = _Job(job_id.decode(errors="replace"), Caller.from_parameters(request.parameters).key)
        with self._preview_channel(request.inputs) as channel:
            if channel:
                parameters[CHANNEL_PARAMETER] = channel
            call = asyncio.ensure_future(self.own_server.infer(self.manifest.name, inputs, parameters))
            await self._report_until_done(call, job, channel, request)
        try:
            outputs = await call
        except (PipelineNotFoundError, ServerConnectionError) as error:
            raise retry_later_error(
                f"the pipeline {self.manifest.name} is not being served", Reason.UNLOADED
            ) from error
        return {"progress": _as_tensor(JobState(job_id=job.id, state="done")), **outputs}

    @contextmanager
    def _preview_channel(self, inputs: Arrays) -> Iterator[str | None]:
        """Yields None if the request wants no previews."""
        if (_first(inputs, "previews") or 0) <= 0:
            yield None
            return
        channel = uuid.uuid4().hex
        self.state.previews.open(channel)
        try:
            yield channel
        finally:
            self.state.previews.close(channel)

    async def _report_until_done(
        self, call: "asyncio.Future[Arrays]", job: _Job, channel: str | None, request: ModelRequest
    ) -> None:
        # If the id is another request's, this one is about to be rejected, and must not touch that one.
        belongs_to_another = "step" in self._progress_of(job)
        throttle, interval = ProgressThrottle(), _FIRST_POLL_SECONDS
        while True:
            done, _ = await asyncio.wait([call], timeout=interval)
            while channel and (preview := self.state.previews.take(channel)):
                _send_preview(preview, job, self._progress_of(job), request)
            if done:
                return
            progress = self._progress_of(job)
            if belongs_to_another:
                belongs_to_another = "step" in progress
            elif request.sender.is_cancelled():
                # Again each time round, since the job may not have been admitted yet.
                self.queues[0].cancel(job.id, job.key)
            elif "step" in progress and throttle.should_send(progress):
                _send(request, {"progress": _as_tensor(progress)})
                interval = _POLL_SECONDS

    def _progress_of(self, job: _Job) -> JobState:
        """All the open streams share one reading of the queues."""
        if time.monotonic() > self._read_at + _POLL_SECONDS:
            self._reader = ProgressReader(self.queues)
            self._read_at = time.monotonic()
        return self._reader.progress_of(job.id, job.key)


def _first(inputs: Arrays, name: str) -> Any:
    return inputs[name][0, 0] if name in inputs else None


def _send_preview(preview: Preview, job: _Job, latest: JobState, request: ModelRequest) -> None:
    file = preview.data
    if _first(request.inputs, "output_encoding") != b"binary":
        file = base64.b64encode(file)
    progress = progress_at(preview, job.id, cast(JobProgress, latest).get("seconds_left", 0))
    _send(request, {"progress": _as_tensor(progress), "preview": column([file])})


def _send(request: ModelRequest, outputs: Arrays) -> None:
    request.sender.send(pb_utils.InferenceResponse(to_tensors(outputs)))


def _as_tensor(progress: JobState) -> np.ndarray:
    return column([json.dumps(progress).encode()])
