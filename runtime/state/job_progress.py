"""Progress and cancelling, by `job_id`."""

import time
from typing import Any

from ..scheduling.queued_request import end_times
from .device_queue import CANCELLED, MAY_BE_LIVE, DeviceQueue


class ProgressReader:
    """Reads a pipeline's queues once, to answer for any number of jobs."""

    def __init__(self, queues: list[DeviceQueue]) -> None:
        self._queues, self._queue = queues, queues[0]
        self._forecasts: dict[int, tuple[int, float]] = {}
        for queue in queues:
            tickets = queue.tickets()
            for position, seconds in enumerate(end_times(tickets, 0, queue.pace.likely)):
                self._forecasts[tickets[position].id] = position, seconds

    def of(self, job_id: str) -> dict[str, Any]:
        rows = self._queue.ledger.read(
            ["ticket", "outcome", "stage", "step", "steps", "stopped", f"id NOTNULL AND {MAY_BE_LIVE}"],
            "handles LEFT JOIN tickets ON id = ticket WHERE handles.pipeline = ? AND job_id = ?",
            time.monotonic(),
            self._queue.pipeline,
            job_id,
        )
        if not rows:
            return {"job_id": job_id, "state": "unknown"}
        ticket, outcome, stage, step, steps, stopped, is_live = rows[0]
        if outcome or stopped or not is_live:
            return {"job_id": job_id, "state": outcome or (CANCELLED if stopped in (None, CANCELLED) else "failed")}
        if ticket not in self._forecasts:
            self._forecasts = ProgressReader(self._queues)._forecasts
        position, seconds = self._forecasts.get(ticket, (0, 0))
        state = "finishing" if stage == "finish" or step == steps else "queued" if step is None else "denoising"
        return {
            "job_id": job_id,
            "state": state,
            "position": position if state == "queued" else 0,
            "step": step or 0,
            "steps": steps,
            "seconds_left": round(seconds, 2),
        }


def cancel(queue: DeviceQueue, job_id: str) -> None:
    queue.ledger.write(
        "UPDATE tickets SET stopped = ? "
        "WHERE stopped IS NULL AND id IN (SELECT ticket FROM handles WHERE pipeline = ? AND job_id = ?)",
        CANCELLED,
        queue.pipeline,
        job_id,
    )
