"""One request to a pipeline, through all its tries."""

import math
import time
from dataclasses import dataclass, field

import numpy as np

from ...client.async_client import PROGRESS_SECONDS, OnProgress
from ...client.fields import AGE_PARAMETER, GROUP_PARAMETER
from ...client.transport import Tensors


@dataclass
class Job:
    pipeline: str
    # With a `job_id` and a `seed`.
    tensors: Tensors
    # The same for the jobs of one request, which then share the work on its photos.
    group: str | None = None
    on_progress: OnProgress | None = None
    progress_seconds: float = PROGRESS_SECONDS
    arrival: float = field(default_factory=time.monotonic)
    # How often a server died while it had this job.
    deaths: int = 0
    # Whether the last try found no room.
    is_refused: bool = False

    @property
    def job_id(self) -> str:
        cell = next(iter(self.tensors["job_id"].flat), b"")
        return cell.decode(errors="replace") if isinstance(cell, bytes) else ""

    @property
    def due(self) -> float:
        deadlines = self.tensors.get("deadline")
        if deadlines is None or deadlines.dtype != np.float32:
            return math.inf
        return self.arrival + float(deadlines[deadlines >= 0].min(initial=math.inf))

    def tensors_now(self) -> Tensors:
        """A server counts the deadline from when the job reaches it."""
        if self.due == math.inf:
            return self.tensors
        deadlines, age = self.tensors["deadline"], np.float32(time.monotonic() - self.arrival)
        return {**self.tensors, "deadline": np.where(deadlines > 0, np.maximum(0, deadlines - age), deadlines)}

    def parameters_now(self) -> dict[str, str | int]:
        parameters: dict[str, str | int] = {AGE_PARAMETER: math.ceil(1000 * (time.monotonic() - self.arrival))}
        return {**parameters, GROUP_PARAMETER: self.group} if self.group else parameters
