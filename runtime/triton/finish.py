"""The last stage: decodes the latents, pastes the photo back around a mask, screens, and encodes the file."""

import asyncio
import base64
import json

import numpy as np

from ...client.fields import FIELDS
from ...pipeline.batches import Tensors
from ...pipeline.images.pictures import encode_file, from_vae_output
from ...pipeline.images.screening import is_flagged, to_checker_input
from ...pipeline.request.job import Job
from .responses import column
from .stage import Stage, unpack_jobs
from .workers import Workers


class Finish(Stage):
    def load(self) -> None:
        super().load()
        self._vae_decoder = self.graph("vae_decoder")
        self._screen = self.manifest.architecture.screen
        self._safety_checker = self.graph("safety_checker") if self._screen else None
        self._encoders = Workers(2)
        for file_format in FIELDS["output_format"].choices:
            encode_file(np.zeros((8, 8, 3), np.uint8), file_format)

    async def handle(self, inputs: Tensors) -> Tensors:
        jobs = unpack_jobs(inputs)
        ticket = jobs[0].ticket
        with self.holding(ticket):
            place = self.queue.take_up(ticket, "finish")
            files = await asyncio.gather(*(self._make_file(job, place, len(jobs) == 1) for job in jobs))
            self.queue.end(ticket, "done")
        self.tally.add("requests", "done")
        self.tally.add("pictures", amount=len(jobs))
        for job in jobs:
            self.tally.add_timings(job.timings)
        return {"image": column(files), "info": column([_info(job) for job in jobs])}

    async def _make_file(self, job: Job, place: int, is_only_row: bool) -> bytes:
        decoded = None
        with self.learning("vae_decoder", 1, job.plan.area, is_only_row and not job.plan.returns_photo):
            if not job.plan.returns_photo:
                decoded = await self.call_vae(self._vae_decoder, "latents", job.arrays["latents"], job, place)
            file, pixels = await self._encoders.run(_compose, job, decoded, place=place)
        if self._screen and self._safety_checker:
            with self.learning("safety_checker", 1, 0, is_only_row):
                shown = await self._encoders.run(to_checker_input, pixels, self._screen, place=place)
                (scores,) = await self._safety_checker.call_for_picture({"pixels": shown}, place)
            if is_flagged(scores, self._screen):
                job.is_flagged = True
                job.warnings.append(
                    "the safety checker flagged the picture, so it is black; try another prompt or seed"
                )
                file = await self._encoders.run(_encode, job, np.zeros_like(pixels), place=place)
        job.end_stage("finish")
        return file


def _compose(job: Job, decoded: np.ndarray | None) -> tuple[bytes, np.ndarray]:
    if decoded is None:
        pixels = job.arrays["photo"]
    else:
        pixels = from_vae_output(decoded, job.plan.size)
        if "mask" in job.arrays:
            pixels = np.where(job.arrays["mask"][..., None], pixels, job.arrays["photo"])
    return _encode(job, pixels), pixels


def _encode(job: Job, pixels: np.ndarray) -> bytes:
    file = encode_file(pixels, job.plan.output_format)
    return base64.b64encode(file) if job.plan.output_encoding == "base64" else file


def _info(job: Job) -> bytes:
    settings = {name: value for name, value in vars(job.plan).items() if name in FIELDS}
    info = {**settings, "flagged": job.is_flagged, "warnings": job.warnings, "timings": job.timings, **job.notes}
    return json.dumps(info).encode()
