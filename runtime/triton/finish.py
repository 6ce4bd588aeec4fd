"""The last stage: decodes the latents, pastes the photo back around a mask, and encodes the file."""

import asyncio
import base64
import json

import numpy as np

from ...client.fields import FIELDS
from ..batches import Tensors
from ..job import Job
from ..pictures import encode_file, from_vae_output
from .responses import column
from .stage import Stage, unpack_jobs
from .workers import Workers


class Finish(Stage):
    def load(self) -> None:
        super().load()
        self._vae_decoder = self.graph("vae_decoder")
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
            file = await self._encoders.run(_encode, job, decoded, place=place)
        job.end_stage("finish")
        return file


def _encode(job: Job, decoded: np.ndarray | None) -> bytes:
    if decoded is None:
        pixels = job.arrays["photo"]
    else:
        pixels = from_vae_output(decoded, job.plan.size)
        if "mask" in job.arrays:
            pixels = np.where(job.arrays["mask"][..., None], pixels, job.arrays["photo"])
    file = encode_file(pixels, job.plan.output_format)
    return base64.b64encode(file) if job.plan.output_encoding == "base64" else file


def _info(job: Job) -> bytes:
    info = {**vars(job.plan), "flagged": False, "warnings": job.warnings, "timings": job.timings, **job.notes}
    return json.dumps(info).encode()
