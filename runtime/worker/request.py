"""A request while its worker has it: how far it has got, and its jobs once they are drawn."""

from ...pipeline.request.job import Job
from ..scheduling.cost_model import CostModel
from ..state.cost_estimates import seconds_of_calls
from ..state.device_queue import Progress
from .active_job import DECODE, DENOISE, ENCODE, ActiveGeneration


class ActiveRequest:
    def __init__(self, jobs: list[Job], pictures: dict[int, ActiveGeneration]) -> None:
        """`pictures` is by row. A row that returns its photo has none."""
        self._jobs, self._pictures = jobs, pictures
        self.reported_step: int | None = None

    @property
    def step(self) -> int | None:
        pictures = self._pictures.values()
        if not any(picture.has_started for picture in pictures):
            return None
        return sum(picture.sampler.steps_done for picture in pictures)

    @property
    def has_news(self) -> bool:
        return self.step != self.reported_step

    def progress(self, costs: dict[str, CostModel]) -> Progress:
        work = sum(job.work["finish"] for job in self._jobs)
        for picture in self._pictures.values():
            if not picture.ended.done():
                work += picture.other_seconds
            if left := picture.sampler.calls_left:
                # With shortcuts, calls are unequal, and the last are the cheapest.
                rest, whole = (
                    seconds_of_calls(calls, picture.job.params.area, costs.__getitem__)
                    for calls in (left, picture.sampler.calls)
                )
                work += picture.job.work[DENOISE] * rest / whole
        return Progress(work, self.step, sum(len(picture.sampler.calls) for picture in self._pictures.values()))

    def drawn_jobs(self) -> list[Job]:
        for row, job in enumerate(self._jobs):
            _note_drawn(job, self._pictures.get(row))
        return self._jobs


def _note_drawn(job: Job, picture: ActiveGeneration | None) -> None:
    """To callers, encoding is part of `prepare` and decoding of `finish`. All the worker's other time is `queue`."""
    job.end_stage("queue")
    seconds = picture.seconds if picture else dict.fromkeys((ENCODE, DENOISE, DECODE), 0.0)
    timings = {
        "prepare": job.timings["prepare"] + seconds[ENCODE],
        "queue": max(0, job.timings["queue"] - sum(seconds.values())),
        "denoise": seconds[DENOISE],
        "finish": seconds[DECODE],
    }
    job.timings = {stage: round(each, 4) for stage, each in timings.items()}
    job.mean_batch_size = round(picture.rows_in_steps / len(picture.sampler.calls), 2) if picture else 0
    job.control_image = job.token_ids = job.token_weights = None
    if picture:
        job.output_image = picture.ended.result()
        if job.mask_image is None:
            # Only pasting back needs it again.
            job.init_image = None
