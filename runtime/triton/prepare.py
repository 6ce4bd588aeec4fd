"""The first stage: checks a request, admits or refuses it, reads its photos, and encodes prompts and photos."""

import asyncio
import math
import time

import numpy as np

from ...client.fields import DEFAULT_PRIORITY, Values
from ...pipeline.batches import Tensors, unet_capacity
from ...pipeline.engines import cpu_lanes
from ...pipeline.images.photos import Photo
from ...pipeline.images.pictures import encode_file
from ...pipeline.request.cells import naming_row
from ...pipeline.request.job import Job, Plan
from ...pipeline.request.rows import check_row, foresee_plan, make_job
from ...pipeline.sampling.schedulers import count_unet_calls
from ...pipeline.sampling.tasks import family_of
from ...pipeline.text.prompt_cache import PromptCache
from ...pipeline.text.prompts import PromptTokenizer, take_text
from ..scheduling.admission import Applicant
from ..scheduling.calibration import calibrate
from ..scheduling.device_queue import Progress
from ..scheduling.estimates import Work
from .responses import column
from .stage import Stage, pack_jobs
from .workers import Workers

_HUGE_PHOTO_PIXELS = 4_000_000
# Checking a smaller request takes less time than handing it to a thread.
_SMALL_REQUEST_BYTES = 100_000


class Prepare(Stage):
    def load(self) -> None:
        super().load()
        self._tokenizer = PromptTokenizer(self.folder, self.manifest.architecture)
        self._prompts = PromptCache()
        self._graphs = {graph: self.graph(graph) for graph in self.manifest.graphs}
        self._family = family_of(self.manifest)
        # Their own threads, so that a refusal doesn't wait for photos to be decoded.
        self._checkers = Workers(2)
        self._readers = Workers(4)
        # A huge photo takes seconds and up to 16 bytes a pixel. Others don't queue behind it.
        self._huge_photo_readers = Workers(2)
        self._measuring = asyncio.Lock()
        self._is_measured = False
        sample = {"prompt": b"warm", "init_image": encode_file(np.zeros((8, 8, 3), np.uint8), "jpeg")}
        make_job(check_row(sample, self.manifest), self.manifest, self._tokenizer)

    async def handle(self, inputs: Tensors) -> Tensors:
        await self._measure_once()
        if "measure_only" in inputs:
            return {"job": column([b""] * len(inputs["prompt"]))}
        arrival = time.monotonic()
        # Every row is checked before a graph works on any: a request succeeds or fails whole.
        size = sum(len(cell) for tensor in inputs.values() if tensor.dtype == object for cell in tensor.flat)
        rows = self._check(inputs) if size < _SMALL_REQUEST_BYTES else await self._checkers.run(self._check, inputs)
        plans = []
        for row, values in enumerate(rows):
            with naming_row(row):
                plans.append(foresee_plan(values, self.manifest))
        pixels = [sum(value.pixels for value in row.values() if isinstance(value, Photo)) for row in rows]
        works, steps = self._foresee_work(plans, pixels)
        applicant = Applicant(
            work=sum(map(sum, works)),
            priority=min(row.get("priority", DEFAULT_PRIORITY) for row in rows),
            deadline=min(row.get("deadline", math.inf) for row in rows),
        )
        booking = self.queue.book(applicant, arrival, steps, {row["job_id"] for row in rows if "job_id" in row})

        with self.holding(booking.ticket):
            readers = self._huge_photo_readers if sum(pixels) > _HUGE_PHOTO_PIXELS else self._readers
            jobs = await readers.run(self._make_jobs, rows, place=booking.place)
            if any(job.plan.steps_run != plan.steps_run for job, plan in zip(jobs, plans, strict=True)):
                # A photo has turned out to be its own mask.
                works, steps = self._foresee_work([job.plan for job in jobs], pixels)
            await asyncio.gather(*(self._encode(job, booking.place, len(jobs) == 1) for job in jobs))
            for job, work in zip(jobs, works, strict=True):
                job.ticket, job.work = booking.ticket, work._asdict()
                job.notes["predicted_seconds"] = round(booking.forecast, 4)
                job.clock = arrival
                job.end_stage("prepare")
            packed = pack_jobs(jobs)
            left = sum(work.denoise + work.finish for work in works)
            self.queue.hand_over(booking.ticket, Progress(left, None, steps))
            return packed

    async def _measure_once(self) -> None:
        """No graph can be called while Triton starts. So `ops serve` asks for this, or else the first request does."""
        if self._is_measured:
            return
        async with self._measuring:
            if not self.costs.are_measured:
                await self._readers.run(self._measure)
            self._is_measured = True

    def _measure(self) -> None:
        calibration = calibrate(
            lambda graph, inputs: self._graphs[graph].call(inputs),
            self.manifest,
            capacity=lambda side: unet_capacity(self.manifest, (side, side), self.on_gpu),
            may_overlap=not self.on_gpu and cpu_lanes() > 1,
        )
        self.costs.store_calibration(calibration)

    def _check(self, inputs: Tensors) -> list[Values]:
        rows = []
        for row in range(len(inputs["prompt"])):
            with naming_row(row):
                rows.append(check_row({name: tensor[row, 0] for name, tensor in inputs.items()}, self.manifest))
        return rows

    def _foresee_work(self, plans: list[Plan], pixels: list[int]) -> tuple[list[Work], int]:
        steps = sum(count_unet_calls(plan, self.manifest) for plan in plans)
        return list(map(self.costs.estimate, plans, pixels)), steps

    def _make_jobs(self, rows: list[Values]) -> list[Job]:
        jobs = []
        for row, values in enumerate(rows):
            with naming_row(row):
                jobs.append(make_job(values, self.manifest, self._tokenizer))
        return jobs

    async def _encode(self, job: Job, place: int, is_only_row: bool) -> None:
        if job.plan.returns_photo:
            return

        async def encode(new_chunks: np.ndarray) -> np.ndarray:
            with self.learning("text_encoder", len(new_chunks), 0, is_only_row):
                return await self._graphs["text_encoder"].call_for_picture({"token_ids": new_chunks}, place)

        token_ids = job.arrays["token_ids"]
        encoded = await self._prompts.encode(token_ids.reshape(-1, token_ids.shape[2]), encode)
        take_text(job, encoded, self.manifest.architecture)
        for name in self._family.photos_encoded(job.plan):
            with self.learning("vae_encoder", 1, job.plan.area, is_only_row):
                pixels = self._family.vae_input(name, job)
                job.arrays[name] = await self.call_vae(self._graphs["vae_encoder"], "pixels", pixels, job, place)
        if "mask" not in job.arrays:
            # Only pasting back needs the pixels again.
            job.arrays.pop("photo", None)
