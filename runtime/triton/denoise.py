"""The second stage: connects Triton to a worker, which turns each job's tokens and input images into an image.

The steps themselves run in runtime/worker/step_loop.py.
"""

import asyncio
import os
from collections.abc import Collection
from functools import partial

import numpy as np

from ...client.caller import Caller
from ...client.errors import ServerConnectionError
from ...pipeline.engines.shared_engines import SharedEngines
from ...pipeline.images.safety_checker import is_flagged, to_checker_input
from ...pipeline.loras.files import LoraFolder
from ...pipeline.request.input_values import prefix_errors_with_row
from ...pipeline.request.job import Job
from ...pipeline.spec.graph_inputs import Arrays
from ...pipeline.spec.manifest import DEVICES_PARAMETER, ON_GPU_PARAMETER, model_name
from ..numpy_check import require_numpy_1
from ..state.queue_snapshot import QueueSnapshot
from ..state.run_folder import HostedStage, find_run_folder
from ..state.server_status import restarting_error
from ..worker.active_job import ActiveGeneration, ActiveJob
from ..worker.preview_sender import PreviewSender
from ..worker.request import ActiveRequest
from ..worker.step_loop import StepLoop
from ..worker.worker import Worker
from ..worker.worker_setup import open_own_worker, open_stock_worker
from .bls_engine import BlsEngine
from .model import EventLoopModel, ModelRequest
from .responses import log_error
from .stage import CALIBRATE, Stage, pack_jobs, unpack_jobs
from .threads import PriorityThreadPool

# A batch is chosen from this many requests at the head of the queue, for each image that it can hold.
_LOOKAHEAD = 12
# After a fault, the process stays for this long, so that the errors reach their callers.
_SECONDS_TO_ANSWER = 1


class Denoise(Stage):
    """Under stock Triton it is a model. Under `ops serve` there is one for each device, within that device's model."""

    _step_loop: StepLoop | None = None
    _has_reported_fault = False
    # Of its worker, among the pipeline's.
    _number = 0

    def load_within(self, host: EventLoopModel, hosted: HostedStage, engines: SharedEngines) -> None:
        """Takes the place of `initialize`. The stage then runs on the host's event loop, until `shut_down`."""
        self._loop, self._number = host._loop, hosted.number
        self._set_up(host.folder.with_name(hosted.name), {DEVICES_PARAMETER: ",".join(hosted.devices)})
        self._shared_engines, self._version_folder = engines, self.repository / hosted.folder
        self.load()

    def load(self) -> None:
        super().load()
        require_numpy_1()
        self._queue = self.queues[self._number]
        self._costs = self.costs[self._number]
        self._worker = self._open_worker()
        self._requests: dict[int, ActiveRequest] = {}
        # The step loop reads it before every call, which is how a cancel takes effect within a step.
        length = _LOOKAHEAD * self.manifest.limits.max_batch
        self._snapshot = QueueSnapshot(find_run_folder(), self._queue.device, self.manifest.name, length)
        self._starting = asyncio.Lock()
        self._lora_readers = PriorityThreadPool(2)

    async def handle(self, request: ModelRequest) -> Arrays:
        if request.inputs["job"][0, 0] == CALIBRATE:
            await self.start_step_loop()
            return request.inputs
        jobs = unpack_jobs(request.inputs)
        if jobs[0].worker != self._number:
            return await self._forward(request.inputs, jobs[0].worker)
        if jobs[0].safety_checker_input is not None:
            return await self._run_safety_checker(jobs[0])
        caller = Caller.from_json(jobs[0].caller)
        with self.observing("denoise", caller):
            return await self._generate(jobs, caller)

    async def close(self) -> None:
        if self._step_loop:
            await asyncio.to_thread(self._step_loop.close)

    def is_stuck(self) -> bool:
        return bool(self._step_loop and self._step_loop.is_stuck)

    def sync(self) -> None:
        super().sync()
        if step_loop := self._step_loop:
            self._report_progress(step_loop)
            step_loop.is_contended = self._queue.has_several_requests()
            # Now, so that what was just written costs the step loop nothing between two steps.
            self._snapshot.read()
            if step_loop.fault and not self._has_reported_fault:
                self._report_fault(step_loop.fault)

    def _open_worker(self) -> Worker:
        if self.is_supervised:
            loras = LoraFolder(self.repository, self.manifest.name)
            return open_own_worker(self.manifest, self._version_folder, loras, self._shared_engines, self.counters)
        return open_stock_worker(
            self.manifest,
            self.repository,
            ON_GPU_PARAMETER in self.config_parameters,
            self.counters,
            open_compiled=lambda graph, device: BlsEngine(model_name(self.manifest.name, graph), device),
        )

    async def start_step_loop(self) -> StepLoop:
        """Starts it once. The device is calibrated first, unless that was done before a restart or a reload."""
        async with self._starting:
            if not self._step_loop:
                calibration = self._costs.read_calibration()
                if calibration is None:
                    calibration = await asyncio.to_thread(self._worker.calibrate)
                    self._costs.store_calibration(calibration)
                self._step_loop = self._worker.start(calibration, self._snapshot.read)
                self.counters.flush()
        return self._step_loop

    async def _generate(self, jobs: list[Job], caller: Caller) -> Arrays:
        request_id = jobs[0].request_id
        with self.working_on(self._queue, request_id):
            generations: dict[int, ActiveGeneration] = {}
            for row, job in enumerate(jobs):
                if not job.params.returns_init_image:
                    with prefix_errors_with_row(row):
                        generations[row] = await self._make_generation(job)
            self._queue.enter_stage(request_id, "denoise")
            self._requests[request_id] = request = ActiveRequest(jobs, generations)
            senders = [self._send_previews(each) for each in generations.values() if each.job.params.previews]
            try:
                with self.charging_on_failure(caller, lambda: request.device_seconds):
                    await self._run(generations.values())
            finally:
                for sender in senders:
                    sender.cancel()
                del self._requests[request_id]
                self.counters.add("key_device_seconds", caller.key, amount=request.device_seconds)
            packed = pack_jobs(request.finished_jobs())
            self._queue.leave_stage(request_id, request.progress({}))
            return packed

    async def _make_generation(self, job: Job) -> ActiveGeneration:
        if job.params.loras:
            # Reading one can take a second, and the event loop answers for all the device's pipelines.
            return await self._lora_readers.run(lambda: self._worker.make_generation(job))
        return self._worker.make_generation(job)

    def _send_previews(self, generation: ActiveGeneration) -> "asyncio.Task[None]":
        """Returns the task that does so. If it fails, the image goes on without previews."""
        sender = PreviewSender(generation, self.state.previews, partial(self._is_preview_flagged, generation))
        return self._create_task(sender.run())

    async def _is_preview_flagged(self, generation: ActiveGeneration, pixels: np.ndarray) -> bool:
        config = self.manifest.architecture.safety_checker
        if config is None:
            return False
        checker_input = await asyncio.to_thread(to_checker_input, pixels, config)
        question = Job(generation.job.params, request_id=generation.request_id, safety_checker_input=checker_input)
        safety_check = self._worker.make_safety_check(question)
        await self._run([safety_check])
        generation.device_seconds += safety_check.device_seconds
        return is_flagged(safety_check.result.result(), config)

    async def _run_safety_checker(self, job: Job) -> Arrays:
        safety_check = self._worker.make_safety_check(job)
        try:
            await self._run([safety_check])
        finally:
            self.sync_soon()
        return pack_jobs([Job(job.params, safety_checker_scores=safety_check.result.result())])

    async def _run(self, jobs: Collection[ActiveJob]) -> None:
        """Gives the jobs to the step loop, and waits until all have their results."""
        step_loop = self._step_loop or await self.start_step_loop()
        step_loop.is_contended = len(jobs) > 1 or self._queue.has_several_requests()
        step_loop.add(*jobs)
        try:
            await asyncio.gather(*(asyncio.wrap_future(job.result) for job in jobs))
        finally:
            for job in jobs:
                step_loop.remove(job)

    async def _forward(self, inputs: Arrays, worker: int) -> Arrays:
        """An ensemble's step names one model, so the first worker gets the other workers' jobs, and sends them on."""
        try:
            return await self.own_server.infer(self.worker_model(worker), inputs)
        except ServerConnectionError as error:
            raise restarting_error() from error

    def _report_progress(self, step_loop: StepLoop) -> None:
        """Shares the cost models as learned so far, and the progress of each request that has made a step."""
        cost_models, saved_work = step_loop.take_estimates()
        progress = {
            request_id: request.progress(cost_models)
            for request_id, request in self._requests.items()
            if request.step != request.reported_step
        }
        with self.state.transaction():
            self._costs.store_cost_models(cost_models)
            if progress or saved_work:
                self._queue.report_progress(progress, saved_work)
        for request_id, reported in progress.items():
            self._requests[request_id].reported_step = reported.step

    def _report_fault(self, fault: Exception) -> None:
        self._has_reported_fault = True
        log_error(fault)
        if self.is_supervised:
            self.state.status.set_phase("restarting")
            # CUDA can't be used again in this process. When it exits, the supervisor restarts Triton.
            asyncio.get_running_loop().call_later(_SECONDS_TO_ANSWER, os._exit, 1)
