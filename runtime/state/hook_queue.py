"""The requests that a hook has, or that wait for one.

They are in the table of requests, so that a cancel, a deadline, a reload and a shutdown all find them. But they are in
no device's queue, where a slow hook would look like a slow device, and get other requests rejected.
"""

import math
from typing import cast

from ...client.errors import Reason, retry_later_error
from ...client.fields import DEFAULT_PRIORITY, Values
from ...client.schemas import Outcome
from .device_queue import DeviceQueue, StoppedError
from .request_table import NewEntry, Progress
from .shared_state import SharedState

MAX_WAITING = 500
# The share of the server's max_wait that a request may be expected to wait for a hook.
_WAIT_SHARE = 0.25


class HookQueue(DeviceQueue):
    """The queue of one of a pipeline's hooks. A request's `work` here is the seconds that the hook usually takes."""

    def __init__(self, state: SharedState, hook: str, processes: int, pipeline: str, reload_id: str) -> None:
        super().__init__(state, f"{pipeline} {hook}", pipeline, reload_id)
        self._hook, self._processes = hook, processes

    @property
    def patience(self) -> float:
        """The longest that a request should really wait, if the prediction was wrong."""
        return 2 * _WAIT_SHARE * self.state.status.read().max_wait

    def require_room(self, key: str) -> None:
        """Raises UnavailableError if the hook is too far behind, and the key has its share of those that wait."""
        count, _ = self.state.requests.count_and_mean_work(self.device)
        if count < self._processes or not (requests := self.requests()):
            return
        # The last to come has the latest timing.
        wait = len(requests) * requests[-1].total_work / self._processes
        limit = _WAIT_SHARE * self.state.status.read().max_wait
        keys = [request.key for request in requests]
        has_share = keys.count(key) * len({key, *keys}) >= len(keys)
        if has_share and (wait > limit or count >= MAX_WAITING):
            problem = f"the server is too busy to run this request's {self._hook} hook"
            raise retry_later_error(problem, Reason.OVERLOADED, max(1, math.ceil(wait - limit)))

    def enter(self, rows: list[Values], key: str, work: float, steps: int, arrival: float, age: float) -> int:
        """Adds a new request, and returns its id, or raises UnavailableError. The last two are as for `admit`."""
        with self.state.transaction():
            self.state.status.require_open(self.pipeline, first_arrival=arrival - age)
            self._require_unused(job_ids_of(rows), key)
            self.require_room(key)
            return self._add(rows, key, work, steps, arrival)

    def leave(self, request_id: int) -> None:
        """Takes out a request that goes on to admission. Until it is admitted, its job is as if it had never come."""
        with self.state.transaction():
            self._require_not_stopped(request_id)
            self.end(request_id, cast(Outcome, "unknown"))

    def take_over(self, queue: DeviceQueue, request_id: int, rows: list[Values], key: str, work: float) -> int:
        """Moves a request here whose device is done with it, and returns its new id."""
        with self.state.transaction():
            self._require_not_stopped(request_id)
            status = self.state.requests.status(request_id)
            assert status
            steps = status.progress.steps
            new_id = self._add(rows, key, work, steps, status.arrival)
            self.state.requests.set_stage(new_id, "finish")
            self.state.requests.set_progress(new_id, Progress(work, steps, steps))
            queue.end(request_id, "done")
            return new_id

    def _require_not_stopped(self, request_id: int) -> None:
        if reason := self.state.requests.stopped().get(request_id):
            raise StoppedError(reason)

    def _add(self, rows: list[Values], key: str, work: float, steps: int, arrival: float) -> int:
        entry = NewEntry(
            device=self.device,
            pipeline=self.pipeline,
            reload_id=self._reload_id,
            queue_order=self.state.requests.order_at_end(self.device),
            priority=DEFAULT_PRIORITY,
            arrival=arrival,
            latency_budget=0,
            deadline=min((arrival + row["deadline"] for row in rows if "deadline" in row), default=None),
            total_work=work,
            remaining_work=work,
            first_position=0,
            predicted_latency=work,
            steps=steps,
            key=key,
        )
        request_id = self.state.requests.add(entry)
        for job_id in job_ids_of(rows):
            self.state.job_ids.add(self.pipeline, key, job_id, request_id)
        return request_id


def job_ids_of(rows: list[Values]) -> set[str]:
    return {row["job_id"] for row in rows if "job_id" in row}
