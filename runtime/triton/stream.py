"""`<name>_stream`: the ensemble, with progress sent while it works. Closing the stream cancels the job."""

import asyncio
import json
import time
import uuid
from typing import Any

import triton_python_backend_utils as pb_utils

from ...client.errors import UnavailableError
from ...client.fields import MAX_STREAMS
from ..batches import Tensors
from ..monitoring.tally import Tally
from ..scheduling.handles import Progresses, cancel
from .graph_client import call_model
from .model import AsyncModel
from .responses import column, read_outputs, to_tensors
from .workers import Workers

_POLL_SECONDS = 0.05
# Progress is sent when it changes, and this often besides.
_HEARTBEAT_SECONDS = 1


class Stream(AsyncModel):
    def load(self) -> None:
        self._callers = Workers(MAX_STREAMS)
        self._open = 0
        self._tally = Tally(self.ledger, self.manifest.name)
        self._progresses, self._read_at = Progresses(self.queue), 0.0

    async def answer(self, inputs: Tensors, sender: Any) -> Tensors:
        if self._open == MAX_STREAMS:
            self._tally.add("requests", "refused")
            self._tally.flush()
            raise UnavailableError(f"the server is following {MAX_STREAMS} jobs, which is its most; retry after 1 s")
        given = inputs["job_id"][0, 0] if "job_id" in inputs else b""
        job_id = given or uuid.uuid4().hex.encode()
        self._open += 1
        try:
            inputs = {**inputs, "job_id": column([job_id])}
            call = asyncio.ensure_future(self._callers.run(self._draw, inputs))
            await self._follow(call, job_id.decode(errors="replace"), sender)
            outputs = await call
        finally:
            self._open -= 1
        return {**outputs, "progress": _as_tensor({"job_id": job_id.decode(), "state": "done"})}

    def _draw(self, inputs: Tensors) -> Tensors:
        return read_outputs(call_model(self.manifest.name, inputs, ["image", "info"]))

    async def _follow(self, call: "asyncio.Future[Tensors]", job_id: str, sender: Any) -> None:
        # If the id is another request's, this one is about to be refused, and must not touch that one.
        is_taken = "step" in self._progress_of(job_id)
        last, sent_at = None, 0.0
        while not (await asyncio.wait([call], timeout=_POLL_SECONDS if last else _POLL_SECONDS / 5))[0]:
            if is_taken:
                is_taken = "step" in self._progress_of(job_id)
            elif sender.is_cancelled():
                # Again at each turn, since the job may not have been admitted yet.
                cancel(self.queue, job_id)
            elif "step" in (progress := self._progress_of(job_id)):
                state = {**progress, "seconds_left": None}
                if state != last or time.monotonic() > sent_at + _HEARTBEAT_SECONDS:
                    last, sent_at = state, time.monotonic()
                    sender.send(pb_utils.InferenceResponse(to_tensors({"progress": _as_tensor(progress)})))

    def _progress_of(self, job_id: str) -> dict[str, Any]:
        if time.monotonic() > self._read_at + _POLL_SECONDS:
            self._progresses, self._read_at = Progresses(self.queue), time.monotonic()
        return self._progresses.of(job_id)


def _as_tensor(progress: dict[str, Any]) -> Any:
    return column([json.dumps(progress).encode()])
