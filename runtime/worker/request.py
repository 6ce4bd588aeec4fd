"""A request while its worker has it: how far it has got, and its jobs once their images have been generated."""

from ...pipeline.request.job import Job
from ..scheduling.cost_model import CostModel
from ..scheduling.work_estimate import denoiser_seconds
from ..state.request_table import Progress
from .active_job import DECODE, DENOISE, ENCODE, ENLARGE, ActiveGeneration


class ActiveRequest:
    """The jobs of one request, whose progress is reported together."""

    def __init__(self, jobs: list[Job], generations: dict[int, ActiveGeneration]) -> None:
        """`generations` is by row. A row with a strength of 0 just returns its init image, and has none."""
        self._jobs = jobs
        self._generations = generations
        self.reported_step: int | None = None

    @property
    def step(self) -> int | None:
        """The steps that all its rows have made, or None until the first has started."""
        generations = self._generations.values()
        if not any(generation.has_started_denoising for generation in generations):
            return None
        return sum(generation.steps_done for generation in generations)

    @property
    def device_seconds(self) -> float:
        return sum(generation.device_seconds for generation in self._generations.values())

    def progress(self, costs: dict[str, CostModel]) -> Progress:
        generations = self._generations.values()
        remaining_work = sum(job.work["finish"] for job in self._jobs)
        remaining_work += sum(_remaining_work(generation, costs) for generation in generations)
        return Progress(remaining_work, self.step, sum(generation.steps for generation in generations))

    def finished_jobs(self) -> list[Job]:
        """Returns the jobs with their output images and timings, and without what the last stage has no use for."""
        for row, job in enumerate(self._jobs):
            seconds = dict.fromkeys((ENCODE, DENOISE, ENLARGE, DECODE), 0.0)
            if generation := self._generations.get(row):
                seconds = generation.seconds
                job.device_seconds = round(generation.device_seconds, 4)
                job.mean_batch_size = round(generation.batch_size_sum / generation.steps, 2)
                job.output_image = generation.result.result()
                if job.mask_image is None:
                    # Only pasting back would need it again.
                    job.init_image = None
            job.control_image = job.token_ids = job.token_weights = None
            job.reference_images = []
            _record_timings(job, seconds)
        return self._jobs


def _remaining_work(generation: ActiveGeneration, costs: dict[str, CostModel]) -> float:
    work = 0.0
    if not generation.result.done():
        work += generation.other_work
    if generation.steps_done < generation.steps:
        # Not the share of the steps that is left: they differ in cost, by their pass, guidance and caching.
        seconds_left = seconds_in_all = 0.0
        for sampler in generation.samplers:
            seconds_left += denoiser_seconds(sampler.calls_left, sampler.params.denoiser_area, costs.__getitem__)
            seconds_in_all += denoiser_seconds(sampler.calls, sampler.params.denoiser_area, costs.__getitem__)
        work += generation.job.work[DENOISE] * seconds_left / seconds_in_all
    return work


def _record_timings(job: Job, device_seconds: dict[str, float]) -> None:
    """To callers, encoding is part of `prepare` and decoding of `finish`. All the worker's other time is `queue`."""
    job.end_stage("queue")
    timings = {
        "prepare": job.timings["prepare"] + device_seconds[ENCODE],
        "queue": max(0, job.timings["queue"] - sum(device_seconds.values())),
        "denoise": device_seconds[DENOISE] + device_seconds[ENLARGE],
        "finish": device_seconds[DECODE],
    }
    job.timings = {stage: round(seconds, 4) for stage, seconds in timings.items()}
