"""The first stage: validates a request, runs `before`, admits or rejects it, decodes its images and tokenises it."""

import asyncio
import ctypes
import json
import math
import time
from functools import partial
from typing import NamedTuple

from PIL import Image

from ...client.caller import Caller
from ...client.fields import AGE_PARAMETER, DEFAULT_PRIORITY, GROUP_PARAMETER, Values
from ...client.image_encoding import encode_image
from ...client.loras import parse_loras
from ...pipeline.images.input_image import InputImage
from ...pipeline.loras.files import LoraFolder
from ...pipeline.request.input_values import prefix_errors_with_row
from ...pipeline.request.job import Job
from ...pipeline.request.params import GenerationParams
from ...pipeline.request.rows import check_row, check_values, make_job, predict_params, read_row, resolve_prompts
from ...pipeline.spec.graph_inputs import Arrays
from ...pipeline.text.prompts import PromptTokenizer
from ..hooks.kept_inputs import KeptInputs, KeptInputsFolder
from ..hooks.stage_hook import StageHook, open_hook, open_queue
from ..scheduling.queued_request import NewRequest
from ..scheduling.work_estimate import WorkEstimate, count_steps
from ..state.device_queue import AdmittedRequest
from ..state.hook_queue import job_ids_of
from ..state.preview_table import CHANNEL_PARAMETER
from ..state.request_table import Progress
from ..state.run_folder import find_run_folder
from .bls import call_model
from .input_image_cache import InputImageCache
from .model import ModelRequest
from .responses import column, log_problem
from .stage import CALIBRATE, Stage, pack_jobs
from .threads import HUGE_IMAGE_PIXELS, PriorityThreadPool

# Validating a smaller request takes less time than handing it to a thread.
_SMALL_REQUEST_BYTES = 100_000
# glibc's setting for the size from which a block is given back when it is freed. Left alone, that rises to 32 MB.
_M_MMAP_THRESHOLD = -3
_GIVEN_BACK_BYTES = 4 * 2**20


class _GatewayParameters(NamedTuple):
    """What a gateway or `<name>_stream` says of a request. client/fields.py explains `group` and the age."""

    caller: Caller
    group: str | None = None
    age_seconds: float = 0
    preview_channel: str | None = None


class _Prediction(NamedTuple):
    """The work that a request is expected to be, on one worker."""

    worker: int
    # Both by row.
    params: list[GenerationParams]
    work: list[WorkEstimate]
    steps: int


class Prepare(Stage):
    """Turns each row of a request into a job. `_prepare` has the steps."""

    def load(self) -> None:
        super().load()
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _GIVEN_BACK_BYTES)
        self._tokenizer = PromptTokenizer(self.folder, self.manifest)
        self._input_images = InputImageCache(self.manifest)
        self._loras = LoraFolder(self.repository, self.manifest.name)
        # Validation has threads of its own, so that a rejection doesn't wait for images to be decoded.
        self._validators = PriorityThreadPool(2)
        self._decoders = PriorityThreadPool(4)
        self._huge_image_decoders = PriorityThreadPool(2)
        self._calibrating = asyncio.Lock()
        self._is_calibrated = False
        warm_up = {"prompt": b"warm", "init_image": encode_image(Image.new("RGB", (8, 8)), "jpeg")}
        make_job(check_row(warm_up, self.manifest), self.manifest, self._tokenizer)
        self._kept_inputs = KeptInputsFolder(find_run_folder())
        self._before = open_hook("before", self.manifest, self.state, self.reload_id, self.folder.parent, log_problem)
        self._after_queue = open_queue("after", self.manifest, self.state, self.reload_id)

    async def close(self) -> None:
        if self._before:
            self._before.pool.close()
        await super().close()

    def is_stuck(self) -> bool:
        return any(pool.is_stuck for pool in (self._validators, self._decoders, self._huge_image_decoders))

    async def handle(self, request: ModelRequest) -> Arrays:
        if "measure_only" in request.inputs:
            await self._calibrate_once()
            return {"job": column([b""] * _count_rows(request.inputs))}
        gateway = _read_parameters(request.parameters)
        with self.observing("prepare", gateway.caller):
            await self._calibrate_once()
            return await self._prepare(request.inputs, gateway)

    async def _prepare(self, inputs: Arrays, gateway: _GatewayParameters) -> Arrays:
        """The cheap steps come first, so that a request which is rejected has cost almost nothing."""
        arrival = time.monotonic()
        rows = await self._validate(inputs)
        if self._after_queue:
            self._after_queue.require_room(gateway.caller.key)
        if self._before:
            rows = await self._run_before(self._before, rows, arrival, gateway)
        rows_without_stream = [] if gateway.preview_channel else _remove_previews(rows)
        prediction = self._predict(rows)
        await self._require_loras(prediction.params)
        admitted = self._admit(rows, prediction, arrival, gateway)
        with self.working_on(self.queues[prediction.worker], admitted.id):
            jobs = await self._make_jobs(rows, admitted, gateway.group)
            for row in rows_without_stream:
                jobs[row].warnings.append(
                    f"previews has no effect unless the request goes to {self.manifest.name}_stream"
                )
            prediction = self._correct_prediction(prediction, rows, jobs, admitted)
            return self._pass_to_worker(jobs, admitted, prediction, arrival, gateway)

    async def _calibrate_once(self) -> None:
        """Has each worker time its device.

        No model can call another while Triton starts. So the supervisor asks for this, or else the first request does.
        """
        if self._is_calibrated:
            return
        async with self._calibrating:
            # One at a time, or each would time the others' use of the host.
            for worker in range(len(self.devices)):
                await asyncio.to_thread(call_model, self.worker_model(worker), {"job": column([CALIBRATE])}, ["job"])
            self._is_calibrated = True

    async def _validate(self, inputs: Arrays) -> list[Values]:
        """Checks every row before any is worked on, so that a request succeeds or fails whole."""
        # The hook may yet supply an input that is missing, or take away one that doesn't fit.
        check = read_row if self._before else check_row

        def check_rows() -> list[Values]:
            rows = []
            for row in range(_count_rows(inputs)):
                with prefix_errors_with_row(row):
                    rows.append(check({name: tensor[row, 0] for name, tensor in inputs.items()}, self.manifest))
            return rows

        size = sum(len(value) for tensor in inputs.values() if tensor.dtype == object for value in tensor.flat)
        if size < _SMALL_REQUEST_BYTES:
            return check_rows()
        return await self._validators.run(check_rows)

    async def _run_before(
        self, hook: StageHook, rows: list[Values], arrival: float, gateway: _GatewayParameters
    ) -> list[Values]:
        """Returns the rows as the hook leaves them."""
        steps = sum(values.get("steps", self.manifest.defaults.steps) for values in rows)
        work = len(rows) * hook.pool.typical_seconds
        request_id = hook.queue.enter(rows, gateway.caller.key, work, steps, arrival, gateway.age_seconds)
        with self.working_on(hook.queue, request_id):
            changed_rows = []
            for row, values in enumerate(rows):
                with prefix_errors_with_row(row):
                    prompts = resolve_prompts(values, self.manifest.defaults)
                    changes = await hook.pool.call(values, prompts, patience=hook.queue.patience)
                    changed = {name: value for name, value in (values | changes).items() if value is not None}
                    check_values(changed, self.manifest)
                    changed_rows.append(changed)
            hook.queue.leave(request_id)
        return changed_rows

    def _predict(self, rows: list[Values]) -> _Prediction:
        """Picks a worker and predicts the work there, from the input images' headers alone."""
        params = []
        for row, values in enumerate(rows):
            with prefix_errors_with_row(row):
                params.append(predict_params(values, self.manifest))
        return self._estimate(self._choose_worker(), rows, params)

    async def _require_loras(self, params: list[GenerationParams]) -> None:
        """The worker would find a wrong LoRA too, but only once the request has been admitted."""
        layout = self.manifest.architecture.loras
        for row, each in enumerate(params):
            if selection := parse_loras(each.loras):
                with prefix_errors_with_row(row):
                    await self._validators.run(partial(self._loras.open_selected, selection, layout))

    def _choose_worker(self) -> int:
        """Returns the worker whose device will be free first. Triton can't tell: to it, every worker looks free."""
        if len(self.queues) == 1:
            return 0
        return min(range(len(self.queues)), key=lambda worker: self.queues[worker].backlog().seconds)

    def _estimate(self, worker: int, rows: list[Values], params: list[GenerationParams]) -> _Prediction:
        work = [self.costs[worker].estimate(each, _input_pixels(row)) for each, row in zip(params, rows, strict=True)]
        steps = sum(count_steps(each, self.manifest) for each in params)
        return _Prediction(worker, params, work, steps)

    def _admit(
        self, rows: list[Values], prediction: _Prediction, arrival: float, gateway: _GatewayParameters
    ) -> AdmittedRequest:
        """Puts the request in its worker's queue, or raises UnavailableError. The rows are queued as one."""
        request = NewRequest(
            work=sum(work.total for work in prediction.work),
            priority=min(row.get("priority", DEFAULT_PRIORITY) for row in rows),
            deadline=min(row.get("deadline", math.inf) for row in rows),
            key=gateway.caller.key,
            weight=gateway.caller.weight,
            is_stored=gateway.caller.is_stored,
        )
        queue = self.queues[prediction.worker]
        return queue.admit(request, arrival, prediction.steps, job_ids_of(rows), gateway.age_seconds)

    async def _make_jobs(self, rows: list[Values], admitted: AdmittedRequest, group: str | None) -> list[Job]:
        """Decodes the input images and tokenises the prompts, on a thread, in the queue's order."""
        if len(rows) > 1 and not group:
            # The rows of one request often bring the same photo.
            group = f"request {admitted.id}"

        def make_jobs() -> list[Job]:
            jobs = []
            for row, values in enumerate(rows):
                with prefix_errors_with_row(row):
                    images = self._input_images.resize(values, group)
                    jobs.append(make_job(values, self.manifest, self._tokenizer, images))
                if images.restoring or self._after_queue:
                    jobs[-1].kept_inputs = key = self._kept_inputs.put(KeptInputs(values, images.restoring))
                    self.start_task(self._delete_when_ended(key, admitted.id))
            return jobs

        pool = self._decoders
        if sum(map(_input_pixels, rows)) > HUGE_IMAGE_PIXELS:
            pool = self._huge_image_decoders
        return await pool.run(make_jobs, order=admitted.order)

    async def _delete_when_ended(self, key: str, request_id: int) -> None:
        """`finish` deletes the inputs that were kept for it, but a request may end before it gets there."""
        while self.state.requests.status(request_id):
            await asyncio.sleep(1)
        self._kept_inputs.delete(key)

    def _correct_prediction(
        self, prediction: _Prediction, rows: list[Values], jobs: list[Job], admitted: AdmittedRequest
    ) -> _Prediction:
        """Only decoding shows whether an init image has holes and so is its own mask, and how large a mask is."""
        params = [job.params for job in jobs]
        if list(map(_amount_of_work, params)) == list(map(_amount_of_work, prediction.params)):
            return prediction
        prediction = self._estimate(prediction.worker, rows, params)
        # Not reported as progress, or the difference would count as work that the device has done.
        work = sum(each.total for each in prediction.work)
        self.state.requests.set_progress(admitted.id, Progress(work, None, prediction.steps))
        return prediction

    def _pass_to_worker(
        self,
        jobs: list[Job],
        admitted: AdmittedRequest,
        prediction: _Prediction,
        arrival: float,
        gateway: _GatewayParameters,
    ) -> Arrays:
        for job, work in zip(jobs, prediction.work, strict=True):
            job.caller = gateway.caller.to_json()
            job.preview_channel = gateway.preview_channel
            job.request_id = admitted.id
            job.worker = prediction.worker
            job.work = work._asdict()
            job.predicted_seconds = round(admitted.predicted_latency, 4)
            job.stage_started_at = arrival
            job.end_stage("prepare")
        packed = pack_jobs(jobs)
        remaining_work = sum(work.total - work.prepare for work in prediction.work)
        self.queues[prediction.worker].leave_stage(admitted.id, Progress(remaining_work, None, prediction.steps))
        return packed


def _remove_previews(rows: list[Values]) -> list[int]:
    """For a request that has no stream to send them to. Returns the rows that had asked for some."""
    return [row for row, values in enumerate(rows) if values.pop("previews", 0)]


def _amount_of_work(params: GenerationParams) -> tuple[int, ...]:
    return params.steps_run, params.denoiser_area, params.restored_area


def _count_rows(inputs: Arrays) -> int:
    return max(map(len, inputs.values()), default=1)


def _input_pixels(row: Values) -> int:
    return sum(value.pixel_count for value in row.values() if isinstance(value, InputImage))


def _read_parameters(text: str) -> _GatewayParameters:
    parameters, caller = json.loads(text), Caller.from_parameters(text)
    group, channel = None, str(parameters.get(CHANNEL_PARAMETER, "")) or None
    if parameters.get(GROUP_PARAMETER):
        group = f"{caller.key} {parameters[GROUP_PARAMETER]}"[:300]
    try:
        return _GatewayParameters(caller, group, int(parameters.get(AGE_PARAMETER, 0)) / 1000, channel)
    except ValueError:
        return _GatewayParameters(caller)
