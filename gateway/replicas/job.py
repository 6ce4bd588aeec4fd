"""A request to a pipeline, as the gateway keeps it from one attempt to the next."""

import json
import math
import secrets
import time
from dataclasses import dataclass, field

import numpy as np

from ...client import Preview, Result
from ...client.async_client import PROGRESS_SECONDS, OnPreview, OnProgress
from ...client.encoding import encode_inputs
from ...client.fields import AGE_PARAMETER, GROUP_PARAMETER, MAX_PROMPT_CHARACTERS, Values
from ...client.transport import Parameters, Tensors
from ..log.record import RequestRecord

# A large photo takes a while to reach a server, which makes its request seem younger there. This allows for that, so
# that a server which is shutting down ends a request that it has begun.
_TRANSIT_SECONDS = 30


@dataclass
class DispatchedJob:
    """One inference request for Triton, and what has happened to it so far. Times are on the monotonic clock."""

    pipeline: str
    # These include a `job_id` to cancel it by, and a `seed`, so that every attempt generates the same image.
    tensors: Tensors
    # The caller's request that it is part of.
    request: RequestRecord
    # The jobs of one HTTP request have the same group, and so share the work on its input images.
    group: str | None = None
    on_progress: OnProgress | None = None
    on_preview: OnPreview | None = None
    progress_seconds: float = PROGRESS_SECONDS
    arrival: float = field(default_factory=time.monotonic)
    # How often a server died while it had this job.
    interruptions: int = 0
    # True while it waits to be sent again after a rejection for overload.
    is_rejected: bool = False
    # True if another job of the same request had been completed before this one was first sent.
    is_rest_of_request: bool = False
    _last_preview_step: int = 0

    def pass_on_preview(self, preview: Preview) -> None:
        """A job that is sent again repeats its previews, and its caller would get more than it asked for."""
        if self.on_preview and preview.step > self._last_preview_step:
            self._last_preview_step = preview.step
            self.on_preview(preview)

    @property
    def job_id(self) -> str:
        """The first row's `job_id`."""
        return self._first_text("job_id") or ""

    @property
    def prompts(self) -> dict[str, str | None]:
        """The first row's, for a log that is to have them."""
        return {name: self._first_text(name) for name in ("prompt", "negative_prompt")}

    @property
    def deadline_at(self) -> float:
        """When the earliest of its rows' deadlines passes. It is infinite if there is none."""
        deadlines = self.tensors.get("deadline")
        if deadlines is None or deadlines.dtype != np.float32:
            return math.inf
        return self.arrival + float(deadlines[deadlines >= 0].min(initial=math.inf))

    def tensors_to_send(self) -> Tensors:
        """Returns the tensors with the job's age taken off each deadline, since a server counts from their arrival."""
        if self.deadline_at == math.inf:
            return self.tensors
        deadlines = self.tensors["deadline"]
        age = np.float32(time.monotonic() - self.arrival)
        return {**self.tensors, "deadline": np.where(deadlines > 0, np.maximum(0, deadlines - age), deadlines)}

    def parameters_to_send(self) -> Parameters:
        """Returns the request parameters for Triton: the job's caller, its age in milliseconds, and its group."""
        parameters = self.request.caller.as_parameters()
        # A server that is shutting down takes the jobs that are older than that, and a stored one can wait.
        if not self.request.is_stored:
            age = time.monotonic() - self.arrival
            if self.is_rest_of_request:
                age += _TRANSIT_SECONDS
            parameters[AGE_PARAMETER] = math.ceil(1000 * age)
        if self.group:
            parameters[GROUP_PARAMETER] = self.group
        return parameters

    def _first_text(self, name: str) -> str | None:
        value = next(iter(self.tensors.get(name, np.array([])).flat), None)
        if not isinstance(value, bytes):
            return None
        # A longer one is about to be rejected.
        return value[: 4 * MAX_PROMPT_CHARACTERS].decode(errors="replace")


def as_tensors(values: Values) -> Tensors:
    """Returns the tensors of a job of one row, whose outputs `as_result` reads."""
    return encode_inputs({"job_id": secrets.token_hex(16), **values, "output_encoding": "binary"})


def as_result(outputs: Tensors) -> Result:
    return Result(outputs["image"][0, 0], json.loads(outputs["info"][0, 0]))
