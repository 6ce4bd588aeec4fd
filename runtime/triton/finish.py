"""The last stage: restores the init image around a mask, runs `after` and the safety checker, and encodes the file."""

import asyncio
import base64
import json
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from ...client.caller import Caller
from ...client.fields import FIELDS, MAX_ROWS
from ...client.image_encoding import encode_image
from ...client.schemas import Info
from ...pipeline.images.compositing import paste_back
from ...pipeline.images.safety_checker import is_flagged, to_checker_input
from ...pipeline.models.architecture import SafetyCheckerConfig
from ...pipeline.request.input_values import prefix_errors_with_row
from ...pipeline.request.job import Job
from ...pipeline.request.rows import resolve_prompts
from ...pipeline.spec.graph_inputs import Arrays
from ..hooks.kept_inputs import KeptInputs, KeptInputsFolder
from ..hooks.stage_hook import StageHook, open_hook
from ..state.run_folder import find_run_folder
from .bls import call_model
from .model import ModelRequest
from .responses import SharedMemoryRoom, column, log_problem
from .stage import Stage, pack_jobs, unpack_jobs
from .threads import HUGE_IMAGE_PIXELS, PriorityThreadPool

# Of the photos that come back at their own size. The others wait as files, which are much smaller.
_MOST_HUGE_IMAGES_IN_MEMORY = 4


class Finish(Stage):
    """Turns each job's pixels into the outputs `image` and `info`."""

    def load(self) -> None:
        super().load()
        self._encoders = PriorityThreadPool(2)
        self._huge_image_encoders = PriorityThreadPool(2)
        self._huge_images_in_memory = asyncio.Semaphore(_MOST_HUGE_IMAGES_IN_MEMORY)
        # Threads of their own, since they mostly wait for a worker, which checks in one call all that it is sent.
        self._safety_checkers = PriorityThreadPool(MAX_ROWS)
        for file_format in FIELDS["output_format"].choices:
            encode_image(Image.new("RGB", (8, 8)), file_format)
        self._shared_memory = SharedMemoryRoom()
        self._kept_inputs = KeptInputsFolder(find_run_folder())
        self._after = open_hook("after", self.manifest, self.state, self.reload_id, self.folder.parent, log_problem)

    async def close(self) -> None:
        if self._after:
            self._after.pool.close()
        await super().close()

    def is_stuck(self) -> bool:
        return self._encoders.is_stuck or self._huge_image_encoders.is_stuck

    async def handle(self, request: ModelRequest) -> Arrays:
        jobs = unpack_jobs(request.inputs)
        caller = Caller.from_json(jobs[0].caller)
        with self.observing("finish", caller), self.charging_on_failure(caller, partial(_device_seconds, jobs)):
            queue, request_id = self.queues[jobs[0].worker], jobs[0].request_id
            with self.working_on(queue, request_id):
                order = queue.enter_stage(request_id, "finish")
                kept = [await self._take_inputs(job) for job in jobs]
                if self._after:
                    rows, work = [each.values for each in kept], len(jobs) * self._after.pool.typical_seconds
                    request_id = self._after.queue.take_over(queue, request_id, rows, caller.key, work)
                    queue = self._after.queue
                    # A worker runs the safety checker only for a request that it finds in a queue.
                    for job in jobs:
                        job.request_id = request_id
            with self.working_on(queue, request_id):
                finishing = [self._finish(row, job, kept[row], order) for row, job in enumerate(jobs)]
                outputs = await asyncio.gather(*finishing)
                self._shared_memory.require_room(sum(len(file) for file, _ in outputs))
                queue.end(request_id, "done")
            self._record_success(jobs, caller)
            return {"image": column([file for file, _ in outputs]), "info": column([info for _, info in outputs])}

    async def _take_inputs(self, job: Job) -> KeptInputs:
        if job.kept_inputs is None:
            return KeptInputs({}, None)
        return await asyncio.to_thread(self._kept_inputs.take, job.kept_inputs)

    async def _finish(self, row: int, job: Job, kept: KeptInputs, order: int) -> tuple[bytes, bytes]:
        """Returns the job's `image` and `info`."""
        async with AsyncExitStack() as turn:
            if job.params.restored_area > HUGE_IMAGE_PIXELS:
                await turn.enter_async_context(self._huge_images_in_memory)
            image = await self._compose(job, kept, order)
            added_info: dict[str, Any] = {}
            if self._after:
                image, added_info = await self._run_after(self._after, row, job, kept, image)
            if config := self.manifest.architecture.safety_checker:
                check = partial(self._is_flagged, job, kept, image, config)
                job.is_flagged = await self._safety_checkers.run(check, order)
            if job.is_flagged:
                # The hook saw the picture, so what it added to `info` may show it too.
                image, added_info = Image.new("RGB", image.size), {}
                job.warnings.append(
                    "the safety checker flagged the picture, so it is black; try another prompt or seed"
                )
            file = await self._threads_for(image.width * image.height).run(partial(_encode, job, image), order)
        job.end_stage("finish")
        return file, json.dumps({**_info_of(job, kept, image, self.manifest.version), **added_info}).encode()

    async def _compose(self, job: Job, kept: KeptInputs, order: int) -> Image.Image:
        if kept.restoring is None:
            return Image.fromarray(paste_back(job))
        restore = partial(kept.restoring.apply, paste_back(job), kept.values["init_image"], job.params)
        return await self._threads_for(job.params.restored_area).run(restore, order)

    async def _run_after(
        self, hook: StageHook, row: int, job: Job, kept: KeptInputs, image: Image.Image
    ) -> tuple[Image.Image, dict[str, Any]]:
        """Returns the final image, and the keys that the hook added to `info`."""
        prompts = resolve_prompts(kept.values, self.manifest.defaults)
        info = _info_of(job, kept, image, self.manifest.version)
        with prefix_errors_with_row(row):
            image, added_info = await hook.pool.call(kept.values, prompts, image, info)
        job.warnings = added_info.pop("warnings")
        return image, added_info

    def _threads_for(self, pixels: int) -> PriorityThreadPool:
        if pixels > HUGE_IMAGE_PIXELS:
            return self._huge_image_encoders
        return self._encoders

    def _is_flagged(self, job: Job, kept: KeptInputs, image: Image.Image, config: SafetyCheckerConfig) -> bool:
        views = [image]
        # In all of a big photo, the part that was drawn may be too small for the checker to see, or off its centre.
        if kept.restoring and kept.restoring.is_partial:
            views.append(kept.restoring.crop_region(image))
        return any(self._check_safety(job, view, config) for view in views)

    def _check_safety(self, job: Job, image: Image.Image, config: SafetyCheckerConfig) -> bool:
        """Asks the worker. It holds the safety checker with its other graphs, so that a GPU has one CUDA context."""
        if image.mode == "RGBA":
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
        checker_input = to_checker_input(np.asarray(image), config)
        question = Job(job.params, request_id=job.request_id, worker=job.worker, safety_checker_input=checker_input)
        (answer,) = unpack_jobs(call_model(self.worker_model(job.worker), pack_jobs([question]), ["job"]))
        assert answer.safety_checker_scores is not None
        return is_flagged(answer.safety_checker_scores, config)

    def _record_success(self, jobs: list[Job], caller: Caller) -> None:
        self.counters.add("requests", "done")
        self.counters.add("pictures", amount=len(jobs))
        self.counters.add("key_pictures", caller.key, amount=len(jobs))
        for job in jobs:
            self.counters.add_timings(job.timings)
        device_seconds = _device_seconds(jobs)
        self.log_request(caller, "done", pictures=len(jobs), device_seconds=device_seconds, timings=jobs[-1].timings)


def _device_seconds(jobs: list[Job]) -> float:
    return round(sum(job.device_seconds for job in jobs), 4)


def _encode(job: Job, image: Image.Image) -> bytes:
    file = encode_image(image, job.params.output_format)
    if job.params.output_encoding == "base64":
        return base64.b64encode(file)
    return file


def _info_of(job: Job, kept: KeptInputs, image: Image.Image, version: int) -> Info:
    params, region = job.params, None
    if kept.restoring:
        region = list(kept.restoring.region)
    return Info(
        prompt=params.prompt,
        negative_prompt=params.negative_prompt,
        loras=params.loras,
        width=image.width,
        height=image.height,
        drawn_size=list(params.size),
        region=region,
        resize_mode=params.resize_mode,
        restore_size=params.restore_size,
        hires=params.hires,
        hires_strength=params.hires_strength,
        hires_steps=params.hires_steps,
        hires_upscaler=params.hires_upscaler,
        first_pass_width=params.first_pass_width,
        first_pass_height=params.first_pass_height,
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
        device_seconds=job.device_seconds,
    )
