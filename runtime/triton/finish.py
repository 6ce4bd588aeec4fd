"""The last stage: restores the init image around a mask, runs the safety checker, and encodes the file."""

import asyncio
import base64
import json
from functools import partial

import numpy as np
from PIL import Image

from ...client.fields import FIELDS, MAX_ROWS
from ...client.image_encoding import encode_image
from ...client.schemas import Info
from ...pipeline.images.compositing import paste_back
from ...pipeline.images.safety_checker import is_flagged, to_checker_input
from ...pipeline.models.architecture import SafetyCheckerConfig
from ...pipeline.request.job import Job
from ...pipeline.spec.graph_inputs import Arrays
from .bls import call_model
from .model import ModelRequest
from .responses import column
from .stage import Stage, pack_jobs, unpack_jobs
from .threads import PriorityThreadPool


class Finish(Stage):
    """Turns each job's pixels into the outputs `image` and `info`."""

    def load(self) -> None:
        super().load()
        self._encoders = PriorityThreadPool(2)
        # Threads of their own, since they mostly wait for a worker, which checks in one call all that it is sent.
        self._safety_checkers = PriorityThreadPool(MAX_ROWS)
        for file_format in FIELDS["output_format"].choices:
            encode_image(Image.new("RGB", (8, 8)), file_format)

    def is_stuck(self) -> bool:
        return self._encoders.is_stuck

    async def handle(self, request: ModelRequest) -> Arrays:
        with self.counting_failure():
            jobs = unpack_jobs(request.inputs)
            queue, request_id = self.queues[jobs[0].worker], jobs[0].request_id
            with self.working_on(queue, request_id):
                order = queue.enter_stage(request_id, "finish")
                files = await asyncio.gather(*(self._make_file(job, order) for job in jobs))
                queue.end(request_id, "done")
            self._count_success(jobs)
            infos = [json.dumps(_info_of(job, self.manifest.version)).encode() for job in jobs]
            return {"image": column(files), "info": column(infos)}

    async def _make_file(self, job: Job, order: int) -> bytes:
        image = paste_back(job)
        if config := self.manifest.architecture.safety_checker:
            job.is_flagged = await self._safety_checkers.run(partial(self._is_flagged, job, image, config), order)
        if job.is_flagged:
            image = np.zeros_like(image)
            job.warnings.append("the safety checker flagged the picture, so it is black; try another prompt or seed")
        file = await self._encoders.run(partial(_encode, job, image), order)
        job.end_stage("finish")
        return file

    def _is_flagged(self, job: Job, image: np.ndarray, config: SafetyCheckerConfig) -> bool:
        """Asks the worker. It holds the safety checker with its other graphs, so that a GPU has one CUDA context."""
        checker_input = to_checker_input(image, config)
        question = Job(job.params, request_id=job.request_id, worker=job.worker, safety_checker_input=checker_input)
        (answer,) = unpack_jobs(call_model(self.worker_model(job.worker), pack_jobs([question]), ["job"]))
        assert answer.safety_checker_scores is not None
        return is_flagged(answer.safety_checker_scores, config)

    def _count_success(self, jobs: list[Job]) -> None:
        self.counters.add("requests", "done")
        self.counters.add("pictures", amount=len(jobs))
        for job in jobs:
            self.counters.add_timings(job.timings)


def _encode(job: Job, image: np.ndarray) -> bytes:
    file = encode_image(Image.fromarray(image), job.params.output_format)
    if job.params.output_encoding == "base64":
        return base64.b64encode(file)
    return file


def _info_of(job: Job, version: int) -> Info:
    params = job.params
    return Info(
        prompt=params.prompt,
        negative_prompt=params.negative_prompt,
        width=params.width,
        height=params.height,
        resize_mode=params.resize_mode,
        steps=params.steps,
        guidance_scale=params.guidance_scale,
        strength=params.strength,
        seed=params.seed,
        scheduler=params.scheduler,
        guidance_cutoff=params.guidance_cutoff,
        cache_interval=params.cache_interval,
        output_format=params.output_format,
        output_encoding=params.output_encoding,
        prompt_syntax=params.prompt_syntax,
        image_guidance_scale=params.image_guidance_scale,
        control_scale=params.control_scale,
        version=version,
        flagged=job.is_flagged,
        warnings=job.warnings,
        timings=job.timings,
        predicted_seconds=job.predicted_seconds,
        rows_a_call=job.mean_batch_size,
    )
