"""Tells a caller how far its job has got."""

from typing import NamedTuple

from ...client.caller import DEFAULT_KEY
from ...client.errors import Reason
from ...client.schemas import JobProgress, JobState
from ..scheduling.queued_request import predict_end_times
from .device_queue import DeviceQueue
from .request_table import RequestStatus


class _Prediction(NamedTuple):
    position: int
    seconds_left: float


class ProgressReader:
    """Reads a pipeline's queues once, and can then answer for any number of jobs."""

    def __init__(self, queues: list[DeviceQueue]) -> None:
        self._queues = queues
        self._predictions = self._predict()

    def progress_of(self, job_id: str, key: str = DEFAULT_KEY) -> JobState:
        """Returns a JobProgress while the job is queued or running."""
        state, pipeline = self._queues[0].state, self._queues[0].pipeline
        job = state.job_ids.find(pipeline, key, job_id)
        if job is None:
            return JobState(job_id=job_id, state="unknown")
        status = state.requests.status(job.request_id)
        if status is None:
            # It has ended, perhaps only since the job was read. With no outcome even now, Triton dropped it.
            job = state.job_ids.find(pipeline, key, job_id) or job
            return JobState(job_id=job_id, state=job.outcome or "cancelled")
        if status.stop_reason is Reason.INTERRUPTED:
            return JobState(job_id=job_id, state="failed")
        if status.stop_reason is Reason.OVERLOADED:
            return JobState(job_id=job_id, state="refused")
        if status.stop_reason or status.is_dropped:
            return JobState(job_id=job_id, state="cancelled")
        return self._progress(job_id, job.request_id, status)

    def _progress(self, job_id: str, request_id: int, status: RequestStatus) -> JobProgress:
        if request_id not in self._predictions:
            self._predictions = self._predict()
        position, seconds_left = self._predictions.get(request_id, _Prediction(0, 0))
        _, step, steps = status.progress
        if status.stage == "finish" or step == steps:
            state, position = "finishing", 0
        elif step is None:
            state = "queued"
        else:
            state, position = "denoising", 0
        return JobProgress(
            job_id=job_id,
            state=state,
            position=position,
            step=step or 0,
            steps=steps,
            seconds_left=round(seconds_left, 2),
        )

    def _predict(self) -> dict[int, _Prediction]:
        """Returns a prediction for each queued request, by its id."""
        predictions = {}
        for queue in self._queues:
            requests = queue.requests()
            for position, seconds in enumerate(predict_end_times(requests, 0, queue.service_rate.expected_slowdown)):
                predictions[requests[position].id] = _Prediction(position, seconds)
        return predictions
