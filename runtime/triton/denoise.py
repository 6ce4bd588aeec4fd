"""The second stage: takes each job through the step loop."""

import asyncio
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

import diffusers
import torch

from ...client.fields import SCHEDULERS
from ...pipeline.batches import Tensors, unet_capacity
from ...pipeline.engines import cpu_lanes
from ...pipeline.request.cells import naming_row
from ...pipeline.request.job import Job
from ...pipeline.sampling.sampler import Sampler
from ...pipeline.sampling.schedulers import make_scheduler
from ..scheduling.costs import Cost
from ..scheduling.device_queue import Progress
from ..scheduling.estimates import seconds_of_calls
from ..scheduling.policy import Lanes
from ..scheduling.tickets import Ticket
from ..worker.step_loop import Run, StepLoop
from .stage import Stage, pack_jobs, unpack_jobs

# A batch is drawn from this many requests at the head of the queue, for each picture that it can hold.
_LOOKAHEAD = 12


class Denoise(Stage):
    def load(self) -> None:
        super().load()
        # A scheduler's arithmetic is tiny, and a pool of threads for it would spin against the UNet.
        torch.set_num_threads(1)
        diffusers.logging.set_verbosity_error()
        for name in SCHEDULERS:
            # One that doesn't suit this model's config fails its own requests, not the server's start.
            with suppress(ValueError, NotImplementedError):
                make_scheduler(name, self.manifest).set_timesteps(4)
        self._unets = {graph: self.graph(graph) for graph in self.manifest.architecture.unets}
        self._requests: dict[int, _Request] = {}
        self._seen = threading.local()

    async def handle(self, inputs: Tensors) -> Tensors:
        jobs = unpack_jobs(inputs)
        ticket = jobs[0].ticket
        with self.holding(ticket):
            request = _Request(jobs)
            for row, job in enumerate(jobs):
                if not job.plan.returns_photo:
                    with naming_row(row):
                        sampler = Sampler(job, self.manifest)
                    request.runs[row] = Run(sampler, ticket, unet_capacity(self.manifest, sampler.size, self.on_gpu))
            self.queue.take_up(ticket, "denoise")
            await self._denoise(ticket, request)
            for row, job in enumerate(jobs):
                _finish_denoising(job, request.runs.get(row))
            packed = pack_jobs(jobs)
            self.queue.hand_over(ticket, request.progress({}))
            return packed

    def tick(self) -> None:
        super().tick()
        costs, saved = self._steps.take_lessons()
        news = {ticket: request.progress(costs) for ticket, request in self._requests.items() if request.has_news}
        self._steps.is_crowded = not self.queue.is_alone()
        with self.ledger.writing():
            for graph, cost in costs.items():
                self.costs.store(graph, cost)
            if news or saved:
                self.queue.report(news, saved)
        for ticket, progress in news.items():
            self._requests[ticket].reported_step = progress.step

    @cached_property
    def _steps(self) -> StepLoop:
        """Made at the first request, by when the costs have been measured."""
        lanes = Lanes(self.devices, self.devices)
        if not self.on_gpu:
            # One call more than the graph runs at once, so that the next is there when a core comes free.
            room = max(2, self.manifest.architecture.guided_rows) * self.manifest.limits.max_call_area
            lanes = Lanes(1, cpu_lanes() + 1, self.costs.overlap_area, room)
        costs = {graph: self.costs.of(graph) for graph in self._unets}
        return StepLoop(self._call_unet, costs, lanes, self._read_queue)

    async def _denoise(self, ticket: int, request: "_Request") -> None:
        self._requests[ticket] = request
        self._steps.is_crowded = len(request.runs) > 1 or not self.queue.is_alone()
        try:
            for run in request.runs.values():
                self._steps.add(run)
            await asyncio.gather(*(asyncio.wrap_future(run.ended) for run in request.runs.values()))
        finally:
            del self._requests[ticket]
            for run in request.runs.values():
                self._steps.remove(run)

    def _call_unet(self, graph: str, inputs: Tensors, wanted: Sequence[str]) -> Tensors:
        outputs = self._unets[graph].counted_call(inputs, wanted)
        self.tally.add("unet_calls", len(outputs["output"]))
        return outputs

    def _read_queue(self) -> tuple[list[Ticket], float]:
        """Before every step, which is how a cancel takes effect within one."""
        if self.ledger.has_changed():
            count = _LOOKAHEAD * self.manifest.limits.max_batch * self.devices
            self._seen.queue = self.queue.next_for_unet(count), self.queue.pace.safe
        return self._seen.queue


class _Request:
    def __init__(self, jobs: list[Job]) -> None:
        self.jobs = jobs
        # By row. A row that returns its photo has none.
        self.runs: dict[int, Run] = {}
        self.reported_step: int | None = None

    @property
    def step(self) -> int | None:
        runs = self.runs.values()
        return sum(run.steps - run.steps_left for run in runs) if any(run.has_started for run in runs) else None

    @property
    def has_news(self) -> bool:
        return self.step != self.reported_step

    def progress(self, costs: dict[str, Cost]) -> Progress:
        work = sum(job.work["finish"] for job in self.jobs)
        for row, run in self.runs.items():
            if left := run.sampler.calls_left:
                # With shortcuts, calls are unequal, and the last are the cheapest.
                rest, whole = (
                    seconds_of_calls(calls, run.area, costs.__getitem__) for calls in (left, run.sampler.calls)
                )
                work += self.jobs[row].work["denoise"] * rest / whole
        return Progress(work, self.step, sum(run.steps for run in self.runs.values()))


def _finish_denoising(job: Job, run: Run | None) -> None:
    job.end_stage("denoise")
    worked = round(run.seconds if run else 0, 4)
    job.timings["queue"] = round(max(0, job.timings.pop("denoise") - worked), 4)
    job.timings["denoise"] = worked
    job.notes["rows_a_call"] = round(run.rows_in_calls / run.steps, 2) if run else 0
    if run:
        job.arrays["latents"] = run.sampler.vae_input()
    job.arrays = {name: array for name, array in job.arrays.items() if name in ("photo", "mask", "latents")}
