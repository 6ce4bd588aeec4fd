"""The first stage: checks a request, reads its photos, and encodes prompts and photos."""

import asyncio
import time

import numpy as np

from ...client.fields import Values
from ..batches import Tensors
from ..job import Job
from ..manifest import TOKENIZER_FILE
from ..photos import Photo
from ..pictures import encode_file, to_vae_input
from ..prompts import PromptTokenizer
from ..rows import check_row, make_job
from .stage import Stage, Workers, naming_row, pack_jobs

_HUGE_PHOTO_PIXELS = 4_000_000


class Prepare(Stage):
    def load(self) -> None:
        self._tokenizer = PromptTokenizer(self.folder / TOKENIZER_FILE, self.manifest.architecture)
        self._text_encoder = self.graph("text_encoder")
        self._vae_encoder = self.graph("vae_encoder")
        self._readers = Workers(4)
        # A huge photo takes seconds and up to 16 bytes a pixel. Others don't queue behind it.
        self._huge_photo_readers = Workers(2)
        sample = {"prompt": b"warm", "init_image": encode_file(np.zeros((8, 8, 3), np.uint8), "jpeg")}
        make_job(check_row(sample, self.manifest), self.manifest, self._tokenizer)

    async def handle(self, inputs: Tensors) -> Tensors:
        arrival = time.monotonic()
        # Every row is checked before a graph works on any: a request succeeds or fails whole.
        rows = await self._readers.run(self._check, inputs)
        pixels = sum(value.pixels for row in rows for value in row.values() if isinstance(value, Photo))
        readers = self._huge_photo_readers if pixels > _HUGE_PHOTO_PIXELS else self._readers
        jobs = await readers.run(self._make_jobs, rows)
        await asyncio.gather(*(self._encode(job) for job in jobs))
        for job in jobs:
            job.clock = arrival
            job.end_stage("prepare")
        return pack_jobs(jobs)

    def _check(self, inputs: Tensors) -> list[Values]:
        rows = []
        for row in range(len(inputs["prompt"])):
            with naming_row(row):
                rows.append(check_row({name: tensor[row, 0] for name, tensor in inputs.items()}, self.manifest))
        return rows

    def _make_jobs(self, rows: list[Values]) -> list[Job]:
        jobs = []
        for row, values in enumerate(rows):
            with naming_row(row):
                jobs.append(make_job(values, self.manifest, self._tokenizer))
        return jobs

    async def _encode(self, job: Job) -> None:
        token_ids = job.arrays.pop("token_ids")
        if job.plan.returns_photo:
            return
        prompts, chunks, length = token_ids.shape
        text = await self._text_encoder.call_for_picture({"token_ids": token_ids.reshape(-1, length)})
        job.arrays["text"] = text.reshape(prompts, chunks * length, -1)
        if "photo" in job.arrays:
            # Only pasting back needs the pixels again.
            photo = job.arrays["photo"] if "mask" in job.arrays else job.arrays.pop("photo")
            job.arrays["moments"] = await self._vae_encoder.call_for_picture({"pixels": to_vae_input(photo)})
