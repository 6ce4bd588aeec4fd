"""A request's life in its device's queue: it is admitted, passes from stage to stage, and ends."""

import math
import time
from collections.abc import Collection
from copy import deepcopy
from typing import NamedTuple

from ...client.caller import DEFAULT_KEY
from ...client.errors import (
    InvalidRequestError,
    Reason,
    UnavailableError,
    cancelled_error,
    deadline_passed_error,
    interrupted_error,
    retry_later_error,
)
from ...client.schemas import Outcome
from ..scheduling.admission import Admission, AdmissionController
from ..scheduling.fair_share import FairShare
from ..scheduling.queued_request import NewRequest, QueuedRequest
from ..scheduling.service_rate import ServiceRate
from .request_table import NewEntry, Progress, StageName
from .shared_state import SharedState


class StoppedError(UnavailableError):
    """An admitted request was ended early: by a cancel, its deadline or a restart, or in favour of another key."""

    def __init__(self, reason: Reason) -> None:
        errors = {
            Reason.CANCELLED: cancelled_error(),
            Reason.DEADLINE_PASSED: deadline_passed_error(),
            Reason.INTERRUPTED: interrupted_error("one of the server's processes died, and it is restarting"),
            Reason.OVERLOADED: retry_later_error("the server is too busy, and other keys need their share", reason),
        }
        super().__init__(str(errors[reason]), reason, errors[reason].retry_after)


class AdmittedRequest(NamedTuple):
    """What `prepare` is told of a request that has been put in the queue."""

    id: int
    order: int
    # In seconds from its arrival.
    predicted_latency: float


class Backlog(NamedTuple):
    """All that a device has admitted and not finished."""

    requests: int
    seconds: float


class DeviceQueue:
    """One pipeline's view of a device's queue. All the pipelines on a device share that queue."""

    def __init__(self, state: SharedState, device: str, pipeline: str, reload_id: str = "") -> None:
        self.state = state
        self.device = device
        self.pipeline = pipeline
        self._reload_id = reload_id

    @property
    def service_rate(self) -> ServiceRate:
        return self.state.service_rates.get(self.device) or ServiceRate()

    def requests(self) -> list[QueuedRequest]:
        return self.state.requests.queue(self.device)

    def next_for_workers(self, count: int) -> list[QueuedRequest]:
        return self.state.requests.at_workers(self.device, count)

    def backlog(self) -> Backlog:
        requests = self.requests()
        work = sum(request.remaining_work for request in requests)
        return Backlog(len(requests), self.service_rate.expected_slowdown * work)

    def has_several_requests(self) -> bool:
        count, _ = self.state.requests.count_and_mean_work(self.device)
        return count > 1

    def admit(
        self, request: NewRequest, arrival: float, steps: int, job_ids: Collection[str], age: float = 0
    ) -> AdmittedRequest:
        """Adds a request to the queue, or raises UnavailableError to reject it.

        Its deadline counts from `arrival`. `age` is how long it had been in a gateway by then.
        """
        with self.state.transaction():
            self.state.status.require_open(self.pipeline, first_arrival=arrival - age)
            self._require_unused(job_ids, request.key)
            now, queue, rate = time.monotonic(), self.requests(), self.service_rate
            waited = now - arrival
            decision = self._decide(request._replace(deadline=request.deadline - waited), queue, now, rate)
            if isinstance(decision, Admission):
                self._update_service_rate(rate)
                for evicted in decision.evicted:
                    self.state.requests.stop(evicted.id, Reason.OVERLOADED)
                    queue.remove(evicted)
                order = self._make_room(behind=queue[decision.position :])
                request_id = self.state.requests.add(self._entry(request, decision, order, arrival, steps))
                for job_id in job_ids:
                    self.state.job_ids.add(self.pipeline, request.key, job_id, request_id)
                latency = waited + rate.correct_latency(decision.predicted_latency, decision.position)
                return AdmittedRequest(request_id, order, latency)
        # Only now, since an error would roll back what the controller remembers of this rejection.
        raise decision

    def enter_stage(self, request_id: int, stage: StageName) -> int:
        """Records that a stage has the request, and returns its order. Raises StoppedError if it must not go on."""
        with self.state.transaction():
            self.state.requests.set_stage(request_id, stage)
            status = self.state.requests.status(request_id)
        if status is None:
            raise StoppedError(Reason.CANCELLED)
        if reason := self.state.requests.stopped().get(request_id):
            raise StoppedError(reason)
        return status.order

    def report_progress(self, by_request: dict[int, Progress], saved_work: float = 0) -> None:
        """Records how far these requests have got. `saved_work` is what batching has saved since the last report."""
        with self.state.transaction():
            completed_work = 0.0
            for request_id, progress in by_request.items():
                if before := self.state.requests.status(request_id):
                    completed_work += before.progress.remaining_work - progress.remaining_work
                    self.state.requests.set_progress(request_id, progress)
            self._update_service_rate(self.service_rate, completed_work, saved_work)

    def leave_stage(self, request_id: int, progress: Progress) -> None:
        """Records that the request is on its way to the next stage."""
        with self.state.transaction():
            self.report_progress({request_id: progress})
            self.state.requests.set_in_transit(request_id)

    def end(self, request_id: int, outcome: Outcome) -> None:
        """Takes a request out of the queue. If it succeeded, later predictions learn from its latency."""
        with self.state.transaction():
            rate, completed_work = self.service_rate, 0.0
            status = self.state.requests.status(request_id)
            if status and outcome == "done":
                latency = time.monotonic() - status.arrival
                rate.record_latency(status.predicted_latency, status.first_position, latency)
                completed_work = status.progress.remaining_work
            self._update_service_rate(rate, completed_work)
            self.state.requests.remove(request_id)
            self.state.job_ids.set_outcome(request_id, outcome)

    def cancel(self, job_id: str, key: str = DEFAULT_KEY) -> None:
        """Stops the key's request that has this job id, if there is one."""
        if job := self.state.job_ids.find(self.pipeline, key, job_id):
            self.state.requests.stop(job.request_id, Reason.CANCELLED)

    def _decide(
        self, request: NewRequest, queue: list[QueuedRequest], now: float, rate: ServiceRate
    ) -> Admission | UnavailableError:
        """Asks the device's admission controller, and stores what it remembers."""
        controller = self.state.admission_controllers.get(self.device) or AdmissionController()
        shares = self.state.fair_shares.get(self.device) or FairShare()
        before = deepcopy((controller, shares))
        try:
            return controller.decide(request, queue, now, self.state.status.read().max_wait, rate, shares)
        except UnavailableError as rejection:
            return rejection
        finally:
            # Any write makes the step loop read the queue again, which a flood of rejections must not do.
            if (controller, shares) != before:
                self.state.admission_controllers.put(self.device, controller)
                self.state.fair_shares.put(self.device, shares)

    def _require_unused(self, job_ids: Collection[str], key: str) -> None:
        for job_id in job_ids:
            job = self.state.job_ids.find(self.pipeline, key, job_id)
            if job and self.state.requests.counts_as_load(job.request_id):
                message = f"job_id {job_id!r} belongs to a request that has not ended; use another"
                raise InvalidRequestError(message)

    def _make_room(self, behind: list[QueuedRequest]) -> int:
        """Returns the order for a new request that goes just before these."""
        if not behind:
            return self.state.requests.order_at_end(self.device)
        self.state.requests.free_order(self.device, behind[0].order)
        return behind[0].order

    def _entry(self, request: NewRequest, admission: Admission, order: int, arrival: float, steps: int) -> NewEntry:
        deadline = None
        if request.deadline < math.inf:
            deadline = arrival + request.deadline
        return NewEntry(
            device=self.device,
            pipeline=self.pipeline,
            reload_id=self._reload_id,
            queue_order=order,
            priority=admission.priority,
            arrival=arrival,
            latency_budget=admission.latency_budget,
            deadline=deadline,
            total_work=request.work,
            remaining_work=request.work,
            first_position=admission.position,
            predicted_latency=admission.predicted_latency,
            steps=steps,
            key=request.key,
            weight=admission.weight,
            virtual_finish=admission.virtual_finish,
        )

    def _update_service_rate(self, rate: ServiceRate, completed_work: float = 0, saved_work: float = 0) -> None:
        count, mean_work = self.state.requests.count_and_mean_work(self.device)
        rate.update(time.monotonic(), count, mean_work, completed_work, saved_work)
        self.state.service_rates.put(self.device, rate)


def total_backlog(queues: list[DeviceQueue]) -> Backlog:
    """The requests on all these devices, and the seconds until the last of them ends."""
    backlogs = [queue.backlog() for queue in queues]
    return Backlog(sum(each.requests for each in backlogs), max(each.seconds for each in backlogs))
