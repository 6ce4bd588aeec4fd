"""The second stage: takes each job through the step loop."""

import asyncio
from contextlib import suppress

import diffusers
import torch

from ...client.fields import SCHEDULERS
from ..batches import Tensors, unet_capacity
from ..gpus import find_gpus
from ..job import Job
from ..sampler import Sampler
from ..schedulers import make_scheduler
from ..step_loop import StepLoop
from .stage import Stage, naming_row, pack_jobs, unpack_jobs


class Denoise(Stage):
    def load(self) -> None:
        # A scheduler's arithmetic is tiny, and a pool of threads for it would spin against the UNet.
        torch.set_num_threads(1)
        diffusers.logging.set_verbosity_error()
        for name in SCHEDULERS:
            # One that doesn't suit this model's config fails its own requests, not the server's start.
            with suppress(ValueError, NotImplementedError):
                make_scheduler(name, self.manifest).set_timesteps(4)
        on_gpu = "on_gpu" in self.parameters
        self._steps = StepLoop(
            self.graph("unet").call,
            capacity=lambda sampler: unet_capacity(self.manifest, sampler.size, on_gpu),
            devices=max(1, len(find_gpus().devices)) if on_gpu else 1,
        )

    async def handle(self, inputs: Tensors) -> Tensors:
        jobs = unpack_jobs(inputs)
        running = []
        for row, job in enumerate(jobs):
            if not job.plan.returns_photo:
                with naming_row(row):
                    running.append((job, Sampler(job, self.manifest)))
        await asyncio.gather(*(self._denoise(job, sampler) for job, sampler in running))
        for job in jobs:
            job.end_stage("denoise")
        return pack_jobs(jobs)

    async def _denoise(self, job: Job, sampler: Sampler) -> None:
        await asyncio.wrap_future(self._steps.submit(sampler))
        job.arrays["latents"] = sampler.vae_input()
        for spent in ("text", "moments"):
            job.arrays.pop(spent, None)
