"""The last stage: decodes the latents, pastes the photo back around a mask, and encodes the file."""

import asyncio
import base64
import json

import numpy as np

from ...client.fields import FIELDS
from ..batches import Tensors
from ..job import Job
from ..pictures import encode_file, from_vae_output
from .stage import Stage, Workers, column, unpack_jobs


class Finish(Stage):
    def load(self) -> None:
        self._vae_decoder = self.graph("vae_decoder")
        self._encoders = Workers(2)
        for file_format in FIELDS["output_format"].choices:
            encode_file(np.zeros((8, 8, 3), np.uint8), file_format)

    async def handle(self, inputs: Tensors) -> Tensors:
        jobs = unpack_jobs(inputs)
        files = await asyncio.gather(*(self._make_file(job) for job in jobs))
        return {"image": column(files), "info": column([_info(job) for job in jobs])}

    async def _make_file(self, job: Job) -> bytes:
        decoded = None
        if not job.plan.returns_photo:
            decoded = await self._vae_decoder.call_for_picture({"latents": job.arrays["latents"]})
        file = await self._encoders.run(_encode, job, decoded)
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
    return json.dumps({**vars(job.plan), "flagged": False, "warnings": job.warnings, "timings": job.timings}).encode()
