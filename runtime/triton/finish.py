"""The last stage: pastes the photo back around a mask, has the picture screened, and encodes the file."""

import asyncio
import base64
import json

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
from .responses import column
from .stage import Stage, pack_jobs, unpack_jobs
from .threads import PriorityThreadPool


class Finish(Stage):
    def load(self) -> None:
        super().load()
        self._encoders = PriorityThreadPool(2)
        # Their own threads, since they mostly wait for a worker, which screens in one call all that it is sent.
        self._screeners = PriorityThreadPool(MAX_ROWS)
        for file_format in FIELDS["output_format"].choices:
            encode_image(Image.new("RGB", (8, 8)), file_format)

    def is_stuck(self) -> bool:
        return self._encoders.is_stuck

    async def handle(self, inputs: Arrays) -> Arrays:
        jobs = unpack_jobs(inputs)
        queue, ticket = self.queues[jobs[0].worker], jobs[0].ticket
        with self.holding(queue, ticket):
            place = queue.take_up(ticket, "finish")
            files = await asyncio.gather(*(self._make_file(job, place) for job in jobs))
            queue.end(ticket, "done")
        self.tally.add("requests", "done")
        self.tally.add("pictures", amount=len(jobs))
        for job in jobs:
            self.tally.add_timings(job.timings)
        return {"image": column(files), "info": column([_info(job) for job in jobs])}

    async def _make_file(self, job: Job, place: int) -> bytes:
        pixels, screen = paste_back(job), self.manifest.architecture.safety_checker
        if screen:
            job.is_flagged = await self._screeners.run(self._is_flagged, job, pixels, screen, place=place)
        if job.is_flagged:
            pixels = np.zeros_like(pixels)
            job.warnings.append("the safety checker flagged the picture, so it is black; try another prompt or seed")
        file = await self._encoders.run(_encode, job, pixels, place=place)
        job.end_stage("finish")
        return file

    def _is_flagged(self, job: Job, pixels: np.ndarray, screen: SafetyCheckerConfig) -> bool:
        """The checker is with the worker's other graphs, so that a GPU has one CUDA context."""
        question = Job(job.params, ticket=job.ticket, worker=job.worker, checker_input=to_checker_input(pixels, screen))
        (answer,) = unpack_jobs(call_model(self.worker_model(job.worker), pack_jobs([question]), ["job"]))
        assert answer.checker_scores is not None
        return is_flagged(answer.checker_scores, screen)


def _encode(job: Job, pixels: np.ndarray) -> bytes:
    file = encode_image(Image.fromarray(pixels), job.params.output_format)
    return base64.b64encode(file) if job.params.output_encoding == "base64" else file


def _info(job: Job) -> bytes:
    params = job.params
    info = Info(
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
        flagged=job.is_flagged,
        warnings=job.warnings,
        timings=job.timings,
        predicted_seconds=job.predicted_seconds,
        rows_a_call=job.mean_batch_size,
    )
    return json.dumps(info).encode()
