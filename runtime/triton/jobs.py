"""The model `<name>_jobs`: reports a job's progress, cancels a job, or reports the pipeline's load or LoRAs."""

import asyncio
import json
import math
import os
import time
from collections import deque
from typing import NamedTuple

import psutil

from ...client.caller import Caller
from ...client.errors import InvalidRequestError
from ...client.fields import FIELDS, JOB_ACTIONS, TAKE_USAGE_PARAMETER, Field
from ...client.schemas import JobState, Load, LoraList
from ...pipeline.loras.files import LoraFolder
from ...pipeline.request.input_values import prefix_errors_with_row, read_input_value
from ...pipeline.spec.graph_inputs import Arrays
from ..monitoring.cpu import read_cpu_seconds
from ..monitoring.load import Reading, report_load
from ..state.job_progress import ProgressReader
from ..state.shared_state import LoadedPipeline
from .model import AsyncModel, ModelRequest
from .responses import column

# The load is that of this many seconds, with one reading kept for each.
_WINDOW_SECONDS = 5
_CPU_READING_SECONDS = 0.5


class _Query(NamedTuple):
    action: str
    job_id: str


class Jobs(AsyncModel):
    """Answers from the shared state alone, so it never waits for a worker."""

    def load(self) -> None:
        loaded = LoadedPipeline(self.devices, list(self.manifest.architecture.graphs))
        self.state.pipelines.put(self.manifest.name, loaded)
        self._triton = psutil.Process(os.getppid())
        self._cpu_read_at = -math.inf
        self._readings = deque([self._take_reading()], _WINDOW_SECONDS)
        self.start_task(self._keep_taking_readings())

    async def handle(self, request: ModelRequest) -> Arrays:
        rows = len(next(iter(request.inputs.values())))
        # All are read before any is carried out, so that a wrong row cancels nothing.
        queries = [_read_query(request.inputs, row) for row in range(rows)]
        key = Caller.from_parameters(request.parameters).key
        if TAKE_USAGE_PARAMETER in json.loads(request.parameters):
            seconds = self.state.unreported_usage.take(self.manifest.name, key)
            return {"info": column([json.dumps({"device_seconds": seconds}).encode()])}
        return {"info": column([json.dumps(self._answer(query, key)).encode() for query in queries])}

    def _answer(self, query: _Query, key: str) -> Load | JobState | LoraList:
        if query.action == "loras":
            return LoraList(loras=LoraFolder(self.repository, self.manifest.name).names())
        if query.action == "load":
            return report_load(self.queues, self.manifest.architecture.graphs, self._readings[0], self._take_reading())
        if query.action == "cancel":
            self.queues[0].cancel(query.job_id, key)
        return ProgressReader(self.queues).progress_of(query.job_id, key)

    def _take_reading(self) -> Reading:
        now = time.monotonic()
        # The CPU times are most of a reading's cost, and a gateway asks ten times a second.
        if now > self._cpu_read_at + _CPU_READING_SECONDS:
            self._cpu = read_cpu_seconds([self._triton, *self._triton.children()])
            self._cpu_read_at = now
        return Reading(now, self.state.counters.totals(), self._cpu)

    async def _keep_taking_readings(self) -> None:
        while True:
            await asyncio.sleep(1)
            self._readings.append(self._take_reading())


def _read_query(inputs: Arrays, row: int) -> _Query:
    def read(field: Field) -> str | None:
        if field.name not in inputs:
            return None
        return read_input_value(field, inputs[field.name][row, 0])

    with prefix_errors_with_row(row):
        job_id = read(FIELDS["job_id"])
        action = read(JOB_ACTIONS) or "progress"
        if job_id is None and action not in ("load", "loras"):
            raise InvalidRequestError("job_id is required, unless the action is load or loras")
    return _Query(action, job_id or "")
