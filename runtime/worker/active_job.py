"""A job that a worker has taken: its calls, and what the scheduling policy needs to know of them."""

from concurrent.futures import Future

import numpy as np

from ...client.fields import MAX_ROWS
from ...pipeline.calls import CallSequence, GraphCalls
from ...pipeline.engines.device import Device
from ...pipeline.generation import generation_calls, safety_checker_calls
from ...pipeline.request.job import Job
from ...pipeline.sampling.sampler import Sampler
from ...pipeline.spec.capacity import max_images_per_call
from ...pipeline.spec.graph_inputs import shape_of
from ...pipeline.spec.manifest import Manifest
from ..scheduling.batching import PendingCall

# What a job is doing. The names are those of its shares in `Job.work`.
ENCODE, DENOISE, DECODE = "encode", "denoise", "decode"


class ActiveJob:
    """Any sequence of calls. With no steps, the policy runs it as soon as it can."""

    def __init__(self, job: Job, calls: GraphCalls, manifest: Manifest, device: Device) -> None:
        self.job, self.ticket, self._manifest = job, job.ticket, manifest
        self.sequence = CallSequence(calls, device)
        # Its result on the host, or its error.
        self.ended: Future[np.ndarray] = Future()
        self.ended.set_running_or_notify_cancel()
        self.has_run_out_of_memory_alone = False
        # In the calls that it was part of: the device's seconds, and the sum of the denoiser's rows.
        self.seconds = {ENCODE: 0.0, DENOISE: 0.0, DECODE: 0.0}
        self.rows_in_steps = 0
        self.has_started = False
        self.next_step: PendingCall | None = None
        self.steps_left = 0
        self.look_ahead()

    @property
    def phase(self) -> str:
        if self.next_step is None:
            return DECODE
        return DENOISE if self.next_call is self.next_step else ENCODE

    @property
    def other_seconds(self) -> float:
        """Its predicted work beside its steps."""
        encoding = self.job.work.get(ENCODE, 0) if self.phase == ENCODE else 0
        return encoding + self.job.work.get(DECODE, 0)

    def look_ahead(self) -> None:
        """Only between calls, since the policy counts on these while one is being made."""
        call, architecture = self.sequence.next_call, self._manifest.architecture
        assert call
        if self.next_step and call.graph == self.next_step.graph:
            self.next_call = self.next_step
        elif call.graph in ("text_encoder", "safety_checker"):
            self.next_call = PendingCall(call.graph, call.batch_size, area=0, batch_key=call.graph, capacity=MAX_ROWS)
        else:
            _, height, width, _ = shape_of(call.graph, call.inputs, architecture)
            self.next_call = PendingCall(
                call.graph, 1, height * width * architecture.vae_scale**2, call.graph, capacity=1
            )


class ActiveGeneration(ActiveJob):
    """It takes no memory on the device until the policy first picks it."""

    def __init__(self, job: Job, manifest: Manifest, device: Device, on_gpu: bool) -> None:
        self.sampler = Sampler(job.params, manifest, device)
        size, chunks = job.params.padded_size, job.text_chunks
        self._steps = {
            (graph, batch_size): PendingCall(
                graph,
                batch_size,
                job.params.area,
                (graph, size, chunks),
                max_images_per_call(manifest, graph, size, chunks, on_gpu),
            )
            for graph, batch_size in set(self.sampler.calls)
        }
        super().__init__(job, generation_calls(job, self.sampler, manifest, device), manifest, device)

    def look_ahead(self) -> None:
        sampler = self.sampler
        self.steps_left = sampler.steps_left
        self.next_step = self._steps[sampler.calls[sampler.steps_done]] if self.steps_left else None
        super().look_ahead()


def screening(job: Job, manifest: Manifest, device: Device) -> ActiveJob:
    assert job.checker_input is not None
    return ActiveJob(job, safety_checker_calls(job.checker_input, device), manifest, device)
