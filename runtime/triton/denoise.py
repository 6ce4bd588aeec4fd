"""The second stage: a worker, which takes each job from tokens and a photo to pixels on its device."""

import asyncio
import os
from collections.abc import Collection

from ...client.errors import ServerConnectionError, UnavailableError
from ...pipeline.request.input_values import prefix_errors_with_row
from ...pipeline.request.job import Job
from ...pipeline.spec.graph_inputs import Arrays
from ...pipeline.spec.manifest import DEVICES_PARAMETER, ON_GPU_PARAMETER, split_model_name, worker_parts
from ..numpy_check import require_numpy_1
from ..state.queue_snapshot import QueueSnapshot
from ..state.run_folder import REPOSITORY_LINK, find_run_folder
from ..state.server_status import RESTARTING, set_closed
from ..worker.active_job import ActiveJob
from ..worker.request import ActiveRequest
from ..worker.step_loop import StepLoop
from .responses import log_error
from .stage import CALIBRATE, Stage, pack_jobs, unpack_jobs
from .worker_setup import open_own_worker, open_stock_worker

# A batch is drawn from this many requests at the head of the queue, for each picture that it can hold.
_LOOKAHEAD = 12
# After a fault, for the errors to reach their callers.
_SECONDS_TO_ANSWER = 1


class Denoise(Stage):
    _step_loop: StepLoop | None = None
    _has_reported_fault = False

    def load(self) -> None:
        super().load()
        require_numpy_1()
        self._number = worker_parts(len(self.devices)).index(split_model_name(self.name)[1])
        self._queue, self._costs = self.queues[self._number], self.costs[self._number]
        self._is_supervised = DEVICES_PARAMETER in self.parameters
        if self._is_supervised:
            repository = find_run_folder() / REPOSITORY_LINK
            self._worker = open_own_worker(self.manifest, repository, self.devices[self._number], self.tally)
        else:
            on_gpu = ON_GPU_PARAMETER in self.parameters
            self._worker = open_stock_worker(self.manifest, self.folder.parent, on_gpu, self.tally)
        self._requests: dict[int, ActiveRequest] = {}
        # The step loop reads it before every call, which is how a cancel takes effect within a step.
        length = _LOOKAHEAD * self.manifest.limits.max_batch
        self._snapshot = QueueSnapshot(find_run_folder(), self._queue.device, self.manifest.name, length)
        self._starting = asyncio.Lock()

    async def answer(self, inputs: Arrays, sender: object) -> Arrays:
        if inputs["job"][0, 0] == CALIBRATE:
            await self._start()
            return inputs
        jobs = unpack_jobs(inputs)
        if jobs[0].worker != self._number:
            return await self._pass_on(inputs, jobs[0].worker)
        if jobs[0].checker_input is not None:
            return await self._screen(jobs[0])
        with self.counting_failure():
            return await self._draw(jobs)

    async def close(self) -> None:
        if self._step_loop:
            await asyncio.to_thread(self._step_loop.close)

    def is_stuck(self) -> bool:
        return bool(self._step_loop and self._step_loop.is_stuck)

    def tick(self) -> None:
        super().tick()
        if not (steps := self._step_loop):
            return
        costs, saved = steps.take_estimates()
        news = {ticket: request.progress(costs) for ticket, request in self._requests.items() if request.has_news}
        steps.is_crowded = not self._queue.is_alone()
        with self.ledger.writing():
            for graph, cost in costs.items():
                self._costs.store(graph, cost)
            if news or saved:
                self._queue.report(news, saved)
        for ticket, progress in news.items():
            self._requests[ticket].reported_step = progress.step
        # Now, so that what was just written costs the step loop nothing between two steps.
        self._snapshot.read()
        if steps.fault and not self._has_reported_fault:
            self._has_reported_fault = True
            log_error(steps.fault)
            if self._is_supervised:
                set_closed(self.ledger, RESTARTING)
                # CUDA can't be used again in this process. Its end has `ops serve` start another.
                asyncio.get_running_loop().call_later(_SECONDS_TO_ANSWER, os._exit, 1)

    async def _start(self) -> StepLoop:
        async with self._starting:
            if not self._step_loop:
                if not self._costs.are_measured:
                    self._costs.store_calibration(await asyncio.to_thread(self._worker.calibrate))
                self._step_loop = self._worker.start(self._costs.read_calibration(), self._snapshot.read)
                self.tally.flush()
        return self._step_loop

    async def _pass_on(self, inputs: Arrays, worker: int) -> Arrays:
        """An ensemble's step names one model, so the first worker gets the others' jobs too."""
        try:
            return await self.triton.infer(self.worker_model(worker), inputs)
        except ServerConnectionError as error:
            raise UnavailableError(RESTARTING) from error

    async def _screen(self, job: Job) -> Arrays:
        screening = self._worker.screening(job)
        try:
            await self._run([screening])
        finally:
            self.tick_soon()
        return pack_jobs([Job(job.params, checker_scores=screening.ended.result())])

    async def _draw(self, jobs: list[Job]) -> Arrays:
        ticket, pictures = jobs[0].ticket, {}
        with self.holding(self._queue, ticket):
            for row, job in enumerate(jobs):
                if not job.params.returns_init_image:
                    with prefix_errors_with_row(row):
                        pictures[row] = self._worker.picture(job)
            self._queue.take_up(ticket, "denoise")
            self._requests[ticket] = request = ActiveRequest(jobs, pictures)
            try:
                await self._run(pictures.values())
            finally:
                del self._requests[ticket]
            packed = pack_jobs(request.drawn_jobs())
            self._queue.hand_over(ticket, request.progress({}))
            return packed

    async def _run(self, jobs: Collection[ActiveJob]) -> None:
        steps = self._step_loop or await self._start()
        steps.is_crowded = len(jobs) > 1 or not self._queue.is_alone()
        steps.add(*jobs)
        try:
            await asyncio.gather(*(asyncio.wrap_future(job.ended) for job in jobs))
        finally:
            for job in jobs:
                steps.remove(job)
