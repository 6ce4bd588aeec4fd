"""`<name>_jobs`: a job's progress, cancelling it, and the pipeline's load."""

import asyncio
import json
import math
import os
import time
from collections import deque
from typing import Any

import psutil

from ...client.errors import InvalidRequestError
from ...client.fields import FIELDS, JOB_ACTIONS
from ...pipeline.request.input_values import prefix_errors_with_row, read_input_value
from ...pipeline.spec.graph_inputs import Arrays
from ..monitoring.counters import read_counts
from ..monitoring.cpu import read_cpu_seconds
from ..monitoring.load import Reading, report_load
from ..state.job_progress import ProgressReader, cancel
from .model import AsyncModel
from .responses import column

_WINDOW_SECONDS = 5
_CPU_SECONDS = 0.5


class Jobs(AsyncModel):
    def load(self) -> None:
        served = {"devices": self.devices, "graphs": self.manifest.architecture.graphs}
        self.ledger.set_fact(f"served/{self.manifest.name}", served)
        self._triton = psutil.Process(os.getppid())
        self._cpu_read_at = -math.inf
        self._readings = deque([self._read()], _WINDOW_SECONDS)
        self.start(self._keep_reading())

    async def handle(self, inputs: Arrays) -> Arrays:
        orders = []
        for row in range(len(next(iter(inputs.values())))):
            with prefix_errors_with_row(row):
                job_id, action = (
                    read_input_value(field, inputs[field.name][row, 0]) if field.name in inputs else None
                    for field in (FIELDS["job_id"], JOB_ACTIONS)
                )
                if job_id is None and action != "load":
                    raise InvalidRequestError("job_id is required, unless the action is load")
            orders.append((job_id or "", action))
        return {"info": column([json.dumps(self._carry_out(*order)).encode() for order in orders])}

    def _carry_out(self, job_id: str, action: str | None) -> dict[str, Any]:
        if action == "load":
            return report_load(self.queues, self.manifest.architecture.graphs, self._readings[0], self._read())
        if action == "cancel":
            cancel(self.queues[0], job_id)
        return ProgressReader(self.queues).of(job_id)

    def _read(self) -> Reading:
        now = time.monotonic()
        # This is most of a reading's cost, and a gateway asks ten times a second.
        if now > self._cpu_read_at + _CPU_SECONDS:
            self._cpu, self._cpu_read_at = read_cpu_seconds([self._triton, *self._triton.children()]), now
        return Reading(now, read_counts(self.ledger), self._cpu)

    async def _keep_reading(self) -> None:
        while True:
            await asyncio.sleep(1)
            self._readings.append(self._read())
