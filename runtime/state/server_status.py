"""Whether the server and its pipelines take requests. The supervisor sets this, and admission reads it."""

import time
from dataclasses import dataclass, replace
from typing import Literal

from ...client.errors import Reason, UnavailableError, retry_later_error
from ...client.fields import DEFAULT_MAX_WAIT
from .database import Database
from .record_table import RecordTable

Phase = Literal["starting", "serving", "draining", "restarting"]
# A server has one status record.
_KEY = "server"


@dataclass(frozen=True)
class ServerRecord:
    """The defaults are for a Triton that is started by hand, and so has no supervisor."""

    phase: Phase = "serving"
    phase_since: float = 0
    max_wait: float = DEFAULT_MAX_WAIT
    restarts: int = 0


@dataclass(frozen=True)
class UnloadedPipeline:
    """Marks a pipeline that `ops deploy unload` is taking out, or has taken out."""


def restarting_error() -> UnavailableError:
    return retry_later_error("the server is restarting", Reason.RESTARTING)


class ServerStatus:
    """The server's phase and settings, and which pipelines are closed."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._server = RecordTable(database, ServerRecord)
        self._unloaded = RecordTable(database, UnloadedPipeline)

    def read(self) -> ServerRecord:
        return self._server.get(_KEY) or ServerRecord()

    def set_starting(self, max_wait: float, restarts: int) -> None:
        self._server.put(_KEY, ServerRecord("starting", time.monotonic(), max_wait, restarts))

    def set_started(self) -> None:
        with self._database.transaction():
            # A worker may have had a fault already, and have asked for a restart.
            if self.read().phase == "starting":
                self.set_phase("serving")

    def set_phase(self, phase: Phase) -> None:
        with self._database.transaction():
            self._server.put(_KEY, replace(self.read(), phase=phase, phase_since=time.monotonic()))

    def close_pipeline(self, pipeline: str) -> None:
        self._unloaded.put(pipeline, UnloadedPipeline())

    def open_pipeline(self, pipeline: str) -> None:
        self._unloaded.delete(pipeline)

    def why_not_ready(self, pipeline: str) -> UnavailableError | None:
        """Why probes and gateways should keep away from this pipeline, if they should."""
        phase = self.read().phase
        if phase == "restarting":
            return restarting_error()
        if phase == "draining":
            return retry_later_error("the server is shutting down", Reason.SHUTTING_DOWN)
        if self._unloaded.get(pipeline):
            return UnavailableError(f"the pipeline {pipeline} is being unloaded", Reason.UNLOADED)
        if phase == "starting":
            return retry_later_error("the server is starting", Reason.STARTING)
        return None

    def require_open(self, pipeline: str, first_arrival: float) -> None:
        """Raises UnavailableError unless a request may be admitted. `first_arrival` is when it reached any gateway."""
        error = self.why_not_ready(pipeline)
        # A request that comes while the server is starting has simply waited for it.
        if error is None or error.reason is Reason.STARTING:
            return
        # A gateway sends the images of one request a few at a time. If it came in time, the rest are taken too.
        if error.reason is Reason.SHUTTING_DOWN and first_arrival < self.read().phase_since:
            return
        raise error
