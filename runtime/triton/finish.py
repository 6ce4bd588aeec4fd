"""The last stage: pastes the photo back around a mask, has the picture screened, and encodes the file."""

import asyncio
import base64
import json

import numpy as np
from PIL import Image

from ...client.fields import FIELDS, MAX_ROWS
from ...client.image_encoding import encode_picture
from ...client.schemas import Info
from ...pipeline.images.compositing import paste_back
from ...pipeline.images.safety_checker import is_flagged, to_checker_input
from ...pipeline.models.architecture import Screen
from ...pipeline.request.job import Job
from ...pipeline.spec.graph_inputs import Arrays
from .bls import call_model
from .responses import column
from .stage import Stage, pack_jobs, unpack_jobs
from .threads import Threads


class Finish(Stage):
    def load(self) -> None:
        super().load()
        self._encoders = Threads(2)
        # Their own threads, since they mostly wait for a worker, which screens in one call all that it is sent.
        self._screeners = Threads(MAX_ROWS)
        for file_format in FIELDS["output_format"].choices:
            encode_picture(Image.new("RGB", (8, 8)), file_format)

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

    def _is_flagged(self, job: Job, pixels: np.ndarray, screen: Screen) -> bool:
        """The checker is with the worker's other graphs, so that a GPU has one CUDA context."""
        question = Job(job.plan, ticket=job.ticket, worker=job.worker, checker_input=to_checker_input(pixels, screen))
        (answer,) = unpack_jobs(call_model(self.worker_model(job.worker), pack_jobs([question]), ["job"]))
        assert answer.checker_scores is not None
        return is_flagged(answer.checker_scores, screen)


def _encode(job: Job, pixels: np.ndarray) -> bytes:
    file = encode_picture(Image.fromarray(pixels), job.plan.output_format)
    return base64.b64encode(file) if job.plan.output_encoding == "base64" else file


def _info(job: Job) -> bytes:
    plan = job.plan
    info = Info(
        prompt=plan.prompt,
        negative_prompt=plan.negative_prompt,
        width=plan.width,
        height=plan.height,
        resize_mode=plan.resize_mode,
        steps=plan.steps,
        guidance_scale=plan.guidance_scale,
        strength=plan.strength,
        seed=plan.seed,
        scheduler=plan.scheduler,
        guidance_cutoff=plan.guidance_cutoff,
        cache_interval=plan.cache_interval,
        output_format=plan.output_format,
        output_encoding=plan.output_encoding,
        prompt_syntax=plan.prompt_syntax,
        image_guidance_scale=plan.image_guidance_scale,
        control_scale=plan.control_scale,
        flagged=job.is_flagged,
        warnings=job.warnings,
        timings=job.timings,
        predicted_seconds=job.predicted_seconds,
        rows_a_call=job.mean_batch_size,
    )
    return json.dumps(info).encode()
