"""`<name>_stream`: the ensemble, with progress sent while it works. Closing the stream cancels the job."""

import asyncio
import json
import time
import uuid
from typing import Any

import triton_python_backend_utils as pb_utils

from ...client.errors import PipelineNotFoundError, ServerConnectionError, UnavailableError
from ...pipeline.spec.graph_inputs import Arrays
from ..state.job_progress import ProgressReader, cancel
from .model import AsyncModel
from .responses import column, to_tensors

_POLL_SECONDS = 0.05
# Progress is sent when it changes, and this often besides.
_HEARTBEAT_SECONDS = 1


class Stream(AsyncModel):
    def load(self) -> None:
        self.start(self._connect())
        self._progresses, self._read_at = ProgressReader(self.queues), 0.0

    async def _connect(self) -> None:
        """Now, since that imports a protocol's libraries, for which the first caller should not wait."""
        _ = self.triton

    async def answer(self, inputs: Arrays, sender: Any) -> Arrays:
        job_id = (inputs["job_id"][0, 0] if "job_id" in inputs else b"") or uuid.uuid4().hex.encode()
        inputs = {**inputs, "job_id": column([job_id])}
        call = asyncio.ensure_future(self.triton.infer(self.manifest.name, inputs))
        await self._follow(call, job_id.decode(errors="replace"), sender)
        try:
            outputs = await call
        except (PipelineNotFoundError, ServerConnectionError) as error:
            raise UnavailableError(f"the pipeline {self.manifest.name} is not being served; retry after 5 s") from error
        done = _as_tensor({"job_id": job_id.decode(), "state": "done"})
        return {"progress": done, **outputs}

    async def _follow(self, call: "asyncio.Future[Arrays]", job_id: str, sender: Any) -> None:
        # If the id is another request's, this one is about to be refused, and must not touch that one.
        is_taken = "step" in self._progress_of(job_id)
        last, sent_at = None, 0.0
        while not (await asyncio.wait([call], timeout=_POLL_SECONDS if last else _POLL_SECONDS / 5))[0]:
            if is_taken:
                is_taken = "step" in self._progress_of(job_id)
            elif sender.is_cancelled():
                # Again at each turn, since the job may not have been admitted yet.
                cancel(self.queues[0], job_id)
            elif "step" in (progress := self._progress_of(job_id)):
                state = {**progress, "seconds_left": None}
                if state != last or time.monotonic() > sent_at + _HEARTBEAT_SECONDS:
                    last, sent_at = state, time.monotonic()
                    sender.send(pb_utils.InferenceResponse(to_tensors({"progress": _as_tensor(progress)})))

    def _progress_of(self, job_id: str) -> dict[str, Any]:
        if time.monotonic() > self._read_at + _POLL_SECONDS:
            self._progresses, self._read_at = ProgressReader(self.queues), time.monotonic()
        return self._progresses.of(job_id)


def _as_tensor(progress: dict[str, Any]) -> Any:
    return column([json.dumps(progress).encode()])
