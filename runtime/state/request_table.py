"""The table of admitted requests that have not ended, on every device."""

import time
from typing import Literal, NamedTuple

from ...client.errors import Reason
from ..monitoring.heartbeat import HANG_SECONDS
from ..scheduling.queued_request import QueuedRequest
from .database import Database

# `in_transit_since` is set from when one stage passes a request on until the next takes it up. `stop_reason` is set
# once it must end early.
SCHEMA = """
CREATE TABLE IF NOT EXISTS requests (
    id INTEGER PRIMARY KEY AUTOINCREMENT, device, pipeline, reload_id, queue_order, priority, arrival, latency_budget,
    deadline, total_work, remaining_work, first_position, predicted_latency, steps, key, weight, virtual_finish,
    stage DEFAULT 'prepare', step, in_transit_since, stop_reason
);
CREATE INDEX IF NOT EXISTS queue ON requests (device, queue_order);
"""
# In the order of QueuedRequest's fields.
_QUEUED_COLUMNS = (
    "id, queue_order, priority, arrival, latency_budget, deadline, total_work, remaining_work, key, weight, "
    "virtual_finish, step NOTNULL"
)

# Triton drops a request between two stages if its gRPC caller has gone, and tells no one. So one that has been in
# transit for this long no longer counts as load, and much later it is deleted.
_COUNTS_IN_TRANSIT_SECONDS = 3
_KEPT_IN_TRANSIT_SECONDS = 600
# These two conditions each take the present time.
_COUNTS_AS_LOAD = f"(in_transit_since IS NULL OR in_transit_since > ? - {_COUNTS_IN_TRANSIT_SECONDS})"
# The next stage may only have paused, so nothing is given up on before that pause would count as a hang.
_MAY_STILL_END = f"(in_transit_since IS NULL OR in_transit_since > ? - {HANG_SECONDS})"

StageName = Literal["prepare", "denoise", "finish"]


class NewEntry(NamedTuple):
    """A request as it is added. The fields are the table's columns, and most are those of QueuedRequest."""

    device: str
    pipeline: str
    reload_id: str
    queue_order: int
    priority: int
    arrival: float
    latency_budget: float
    deadline: float | None
    total_work: float
    remaining_work: float
    # What admission said, kept so that its prediction can be compared with what happens.
    first_position: int
    predicted_latency: float
    steps: int
    key: str
    weight: float = 1
    virtual_finish: float = 0


class Progress(NamedTuple):
    """How far a request has got. Its steps are the denoiser calls of all its rows."""

    remaining_work: float
    # None until its first step starts.
    step: int | None
    steps: int


class RequestStatus(NamedTuple):
    """Where one request is now."""

    order: int
    stage: StageName
    progress: Progress
    arrival: float
    first_position: int
    predicted_latency: float
    stop_reason: Reason | None
    # Whether it has been between two stages for so long that Triton must have dropped it.
    is_dropped: bool


class RequestTable:
    """Reads and changes single facts. DeviceQueue combines these into the steps of a request's life."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, entry: NewEntry) -> int:
        """Returns the request's id. Ids rise, and are never used again."""
        statement = f"INSERT INTO requests ({', '.join(entry._fields)}) VALUES ({', '.join('?' * len(entry))})"
        request_id = self._database.write(statement, *entry).lastrowid
        assert request_id is not None
        return request_id

    def remove(self, request_id: int) -> None:
        """Removes a request that has ended, and any that Triton dropped long ago."""
        too_old = time.monotonic() - _KEPT_IN_TRANSIT_SECONDS
        self._database.write("DELETE FROM requests WHERE id = ? OR in_transit_since < ?", request_id, too_old)

    def status(self, request_id: int) -> RequestStatus | None:
        row = self._database.read_one(
            "SELECT remaining_work, step, steps, queue_order, stage, arrival, first_position, "
            f"predicted_latency, stop_reason, {_MAY_STILL_END} FROM requests WHERE id = ?",
            time.monotonic(),
            request_id,
        )
        if row is None:
            return None
        order, stage, arrival, first_position, predicted_latency, stop_reason, may_still_end = row[3:]
        return RequestStatus(
            order=order,
            stage=stage,
            progress=Progress(*row[:3]),
            arrival=arrival,
            first_position=first_position,
            predicted_latency=predicted_latency,
            stop_reason=Reason(stop_reason) if stop_reason else None,
            is_dropped=not may_still_end,
        )

    def owner(self, request_id: int) -> tuple[str, str] | None:
        """The pipeline that admitted the request, and that pipeline's reload id."""
        row = self._database.read_one("SELECT pipeline, reload_id FROM requests WHERE id = ?", request_id)
        if row is None:
            return None
        return row[0], row[1]

    def counts_as_load(self, request_id: int) -> bool:
        query = f"SELECT 1 FROM requests WHERE id = ? AND {_COUNTS_AS_LOAD}"
        return self._database.read_one(query, request_id, time.monotonic()) is not None

    def queue(self, device: str) -> list[QueuedRequest]:
        """A device's whole queue, in order."""
        condition = f"stop_reason IS NULL AND {_COUNTS_AS_LOAD} ORDER BY queue_order"
        return self._read_queue(device, condition, time.monotonic())

    def at_workers(self, device: str, limit: int) -> list[QueuedRequest]:
        """The first requests in a device's queue that have reached a worker and not left it."""
        condition = (
            "stop_reason IS NULL AND stage = 'denoise' AND in_transit_since IS NULL ORDER BY queue_order LIMIT ?"
        )
        return self._read_queue(device, condition, limit)

    def count_and_mean_work(self, device: str) -> tuple[int, float]:
        """How many requests a device has, and the mean of their total work."""
        query = f"SELECT count(*), ifnull(avg(total_work), 0) FROM requests WHERE device = ? AND {_COUNTS_AS_LOAD}"
        row = self._database.read_one(query, device, time.monotonic())
        assert row
        return row[0], row[1]

    def count_unfinished(self, pipeline: str | None = None, reload_id: str | None = None) -> int:
        """How many requests may still end: in all, or of one pipeline, or of one reload of it."""
        query = (
            f"SELECT count(*) FROM requests WHERE {_MAY_STILL_END} "
            "AND pipeline = ifnull(?, pipeline) AND reload_id = ifnull(?, reload_id)"
        )
        row = self._database.read_one(query, time.monotonic(), pipeline, reload_id)
        assert row
        return row[0]

    def order_at_end(self, device: str) -> int:
        """The order that puts a new request at the end of a device's queue."""
        row = self._database.read_one("SELECT ifnull(max(queue_order), 0) + 1 FROM requests WHERE device = ?", device)
        assert row
        return row[0]

    def free_order(self, device: str, order: int) -> None:
        """Moves the request with this order, and all behind it, back by one."""
        statement = "UPDATE requests SET queue_order = queue_order + 1 WHERE device = ? AND queue_order >= ?"
        self._database.write(statement, device, order)

    def set_progress(self, request_id: int, progress: Progress) -> None:
        statement = "UPDATE requests SET remaining_work = ?, step = ?, steps = ? WHERE id = ?"
        self._database.write(statement, *progress, request_id)

    def set_stage(self, request_id: int, stage: StageName) -> None:
        self._database.write("UPDATE requests SET stage = ?, in_transit_since = NULL WHERE id = ?", stage, request_id)

    def set_in_transit(self, request_id: int) -> None:
        self._database.write("UPDATE requests SET in_transit_since = ? WHERE id = ?", time.monotonic(), request_id)

    def stop(self, request_id: int, reason: Reason) -> None:
        """Marks a request to be ended early. The stage that holds it notices, and answers its caller."""
        statement = "UPDATE requests SET stop_reason = ? WHERE id = ? AND stop_reason IS NULL"
        self._database.write(statement, reason.value, request_id)

    def stop_all(self, reason: Reason) -> None:
        self._database.write("UPDATE requests SET stop_reason = ? WHERE stop_reason IS NULL", reason.value)

    def stopped(self) -> dict[int, Reason]:
        """The requests that must end now, because they were stopped or their deadline has passed, with the reason."""
        source = "requests WHERE stop_reason NOTNULL OR deadline < ?"
        rows = self._database.read_many(["id", "stop_reason"], source, time.monotonic())
        return {request_id: Reason(reason or Reason.DEADLINE_PASSED) for request_id, reason in rows}

    def _read_queue(self, device: str, condition: str, *values: object) -> list[QueuedRequest]:
        source = f"requests WHERE device = ? AND {condition}"
        rows = self._database.read_many(_QUEUED_COLUMNS.split(", "), source, device, *values)
        return [QueuedRequest(*row) for row in rows]
