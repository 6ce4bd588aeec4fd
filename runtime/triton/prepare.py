"""The first stage: checks a request, admits or refuses it, picks its worker, reads its photos and tokenises."""

import asyncio
import ctypes
import json
import math
import time
from typing import Any

import numpy as np
from PIL import Image

from ...client.fields import AGE_PARAMETER, DEFAULT_PRIORITY, GROUP_PARAMETER, Values
from ...client.image_encoding import encode_image
from ...pipeline.images.input_image import InputImage
from ...pipeline.request.input_values import prefix_errors_with_row
from ...pipeline.request.job import GenerationParams, Job
from ...pipeline.request.rows import check_row, make_job, predict_params
from ...pipeline.sampling.schedulers import count_denoiser_calls
from ...pipeline.spec.graph_inputs import Arrays
from ...pipeline.text.prompts import PromptTokenizer
from ..scheduling.admission import NewRequest
from ..state.cost_estimates import Work
from ..state.device_queue import Progress
from .bls import call_model
from .input_image_cache import InputImageCache
from .responses import column
from .stage import CALIBRATE, Stage, pack_jobs
from .threads import PriorityThreadPool

_HUGE_PHOTO_PIXELS = 4_000_000
# Checking a smaller request takes less time than handing it to a thread.
_SMALL_REQUEST_BYTES = 100_000
# glibc's setting for the size from which a block is given back when it is freed. Left alone, that rises to 32 MB.
_M_MMAP_THRESHOLD, _GIVEN_BACK_BYTES = -3, 4 * 2**20


class Prepare(Stage):
    def load(self) -> None:
        super().load()
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _GIVEN_BACK_BYTES)
        self._tokenizer = PromptTokenizer(self.folder, self.manifest)
        self._photos = InputImageCache(self.manifest)
        # Their own threads, so that a refusal doesn't wait for photos to be decoded.
        self._checkers = PriorityThreadPool(2)
        self._readers = PriorityThreadPool(4)
        # A huge photo takes seconds and up to 16 bytes a pixel. Others don't queue behind it.
        self._huge_photo_readers = PriorityThreadPool(2)
        self._measuring = asyncio.Lock()
        self._is_measured = False
        sample = {"prompt": b"warm", "init_image": encode_image(Image.new("RGB", (8, 8)), "jpeg")}
        make_job(check_row(sample, self.manifest), self.manifest, self._tokenizer)

    def is_stuck(self) -> bool:
        return any(threads.is_stuck for threads in (self._checkers, self._readers, self._huge_photo_readers))

    def read(self, request: Any) -> Arrays:
        return {**super().read(request), "parameters": np.array(request.parameters(), object)}

    async def handle(self, inputs: Arrays) -> Arrays:
        group, age = _read_parameters(inputs.pop("parameters").item())
        await self._measure_once()
        if "measure_only" in inputs:
            return {"job": column([b""] * len(inputs["prompt"]))}
        arrival = time.monotonic()
        # Every row is checked before a graph works on any: a request succeeds or fails whole.
        size = sum(len(cell) for tensor in inputs.values() if tensor.dtype == object for cell in tensor.flat)
        rows = self._check(inputs) if size < _SMALL_REQUEST_BYTES else await self._checkers.run(self._check, inputs)
        params_by_row = []
        for row, values in enumerate(rows):
            with prefix_errors_with_row(row):
                params_by_row.append(predict_params(values, self.manifest))
        pixels = [sum(value.pixel_count for value in row.values() if isinstance(value, InputImage)) for row in rows]
        worker = self._choose_worker()
        queue, (works, steps) = self.queues[worker], self._foresee_work(worker, params_by_row, pixels)
        applicant = NewRequest(
            work=sum(map(sum, works)),
            priority=min(row.get("priority", DEFAULT_PRIORITY) for row in rows),
            deadline=min(row.get("deadline", math.inf) for row in rows),
        )
        booking = queue.book(applicant, arrival, steps, {row["job_id"] for row in rows if "job_id" in row}, age)
        if len(rows) > 1:
            group = group or f"ticket {booking.ticket}"

        with self.holding(queue, booking.ticket):
            readers = self._huge_photo_readers if sum(pixels) > _HUGE_PHOTO_PIXELS else self._readers
            jobs = await readers.run(self._make_jobs, rows, group, place=booking.place)
            if any(job.params.steps_run != params.steps_run for job, params in zip(jobs, params_by_row, strict=True)):
                # A photo has turned out to be its own mask.
                works, steps = self._foresee_work(worker, [job.params for job in jobs], pixels)
            for job, work in zip(jobs, works, strict=True):
                job.ticket, job.worker, job.work = booking.ticket, worker, work._asdict()
                job.predicted_seconds = round(booking.forecast, 4)
                job.clock = arrival
                job.end_stage("prepare")
            packed = pack_jobs(jobs)
            left = sum(sum(work) - work.prepare for work in works)
            queue.hand_over(booking.ticket, Progress(left, None, steps))
            return packed

    async def _measure_once(self) -> None:
        """No model can call another while Triton starts. So `ops serve` asks for this, or the first request does."""
        if self._is_measured:
            return
        async with self._measuring:
            # One at a time, or each would time the others' use of the host.
            for worker in range(len(self.devices)):
                await asyncio.to_thread(call_model, self.worker_model(worker), {"job": column([CALIBRATE])}, ["job"])
            self._is_measured = True

    def _choose_worker(self) -> int:
        """The one whose device will be free first. Triton can't tell, since to it every worker looks free."""
        if len(self.queues) == 1:
            return 0
        return min(range(len(self.queues)), key=lambda worker: self.queues[worker].backlog()[1])

    def _check(self, inputs: Arrays) -> list[Values]:
        rows = []
        for row in range(len(inputs["prompt"])):
            with prefix_errors_with_row(row):
                rows.append(check_row({name: tensor[row, 0] for name, tensor in inputs.items()}, self.manifest))
        return rows

    def _foresee_work(
        self, worker: int, params_by_row: list[GenerationParams], pixels: list[int]
    ) -> tuple[list[Work], int]:
        steps = sum(count_denoiser_calls(params, self.manifest) for params in params_by_row)
        return list(map(self.costs[worker].estimate, params_by_row, pixels)), steps

    def _make_jobs(self, rows: list[Values], group: str | None) -> list[Job]:
        jobs = []
        for row, values in enumerate(rows):
            with prefix_errors_with_row(row):
                jobs.append(make_job(values, self.manifest, self._tokenizer, self._photos.fit(values, group)))
        return jobs


def _read_parameters(text: str) -> tuple[str | None, float]:
    """The request's group, and its age in seconds."""
    try:
        parameters = json.loads(text)
        return str(parameters.get(GROUP_PARAMETER, ""))[:200] or None, int(parameters.get(AGE_PARAMETER, 0)) / 1000
    except ValueError:
        return None, 0
