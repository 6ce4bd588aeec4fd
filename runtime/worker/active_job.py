"""A job while a worker has it: its sequence of graph calls, and what the batching policy needs to know of them."""

from collections.abc import Callable
from concurrent.futures import Future

import numpy as np

from ...client.fields import MAX_ROWS
from ...pipeline.calls import CallSequence, GraphCalls
from ...pipeline.engines.device import Device
from ...pipeline.generation import generation_calls
from ...pipeline.loras.inputs import JobLoras
from ...pipeline.previews import PreviewDecoder, PreviewMaker, PreviewPixels
from ...pipeline.request.job import Job
from ...pipeline.sampling.sampler import Sampler, make_samplers
from ...pipeline.spec.capacity import max_images_per_call
from ...pipeline.spec.graph_inputs import shape_of
from ...pipeline.spec.manifest import Manifest
from ..scheduling.batching import PendingCall

# The phases of a job at the worker. These are also their keys in `Job.work`.
ENCODE, DENOISE, DECODE = "encode", "denoise", "decode"
# The VAE's calls between two passes. In `Job.work` they are part of DENOISE.
ENLARGE = "enlarge"


class ActiveJob:
    """Any sequence of graph calls. If it has no denoising steps, as a safety check, it runs as soon as it can."""

    def __init__(self, job: Job, calls: GraphCalls, manifest: Manifest, device: Device) -> None:
        self.job = job
        self.request_id = job.request_id
        self._manifest = manifest
        self.sequence = CallSequence(calls, device)
        # The sequence's result on the host, or its error.
        self.result: Future[np.ndarray] = Future()
        self.result.set_running_or_notify_cancel()
        self.has_run_out_of_memory_alone = False
        # Over all the calls that it was part of: the device's seconds, and the sum of the denoiser's batch sizes.
        self.seconds = dict.fromkeys((ENCODE, DENOISE, ENLARGE, DECODE), 0.0)
        self.batch_size_sum = 0
        # Its own part of those seconds, which its key is charged for.
        self.device_seconds = 0.0
        self.has_started_denoising = False
        self.pending_step: PendingCall | None = None
        self.steps_left = 0
        # The step loop calls it, from its own thread. It must not wait.
        self.on_preview: Callable[[PreviewPixels], object] | None = None
        self.update_pending_call()

    @property
    def phase(self) -> str:
        """What its pending call counts as. Anything after the last step is DECODE, and so is a safety check."""
        if self.pending_step is None:
            return DECODE
        if self.pending_call is self.pending_step:
            return DENOISE
        return ENLARGE if self.has_started_denoising else ENCODE

    @property
    def other_work(self) -> float:
        """The predicted seconds of encoding and decoding that it still needs."""
        work = self.job.work.get(DECODE, 0)
        if self.phase == ENCODE:
            work += self.job.work.get(ENCODE, 0)
        return work

    def take_preview(self) -> PreviewPixels | None:
        """Returns the preview that its last call led to, if any."""
        return None

    def update_pending_call(self) -> None:
        """Describes the sequence's next call to the policy. Call it only between calls: the policy relies on it."""
        call, architecture = self.sequence.next_call, self._manifest.architecture
        assert call
        if self.pending_step and call.graph == self.pending_step.graph:
            self.pending_call = self.pending_step
        elif call.graph in ("text_encoder", "safety_checker"):
            self.pending_call = PendingCall(
                call.graph, call.batch_size, area=0, batch_key=call.graph, max_jobs=MAX_ROWS
            )
        else:
            # The VAE takes one image or tile a call.
            shape = shape_of(call.graph, call.inputs, architecture)
            area = shape.latent_height * shape.latent_width * architecture.vae_scale**2
            self.pending_call = PendingCall(call.graph, 1, area, batch_key=call.graph, max_jobs=1)


class ActiveGeneration(ActiveJob):
    """The generation of one image. It takes no memory on the device until the policy first picks it."""

    def __init__(
        self,
        job: Job,
        manifest: Manifest,
        device: Device,
        on_gpu: bool,
        loras: JobLoras | None,
        preview_decoder: PreviewDecoder | None,
    ) -> None:
        # One for each pass.
        self.samplers = make_samplers(job.params, manifest, device)
        self._pending_steps = [step for each in self.samplers for step in _describe_steps(job, each, manifest, on_gpu)]
        self.steps = len(self._pending_steps)
        self._previews = None
        if preview_decoder and job.params.previews:
            self._previews = PreviewMaker(preview_decoder, job.params.previews, self.samplers)
        calls = generation_calls(job, self.samplers, manifest, device, loras, self._previews)
        super().__init__(job, calls, manifest, device)

    @property
    def steps_done(self) -> int:
        return sum(sampler.steps_done for sampler in self.samplers)

    def take_preview(self) -> PreviewPixels | None:
        return self._previews.take() if self._previews else None

    def update_pending_call(self) -> None:
        self.steps_left = self.steps - self.steps_done
        self.pending_step = self._pending_steps[self.steps_done] if self.steps_left else None
        super().update_pending_call()


def _describe_steps(job: Job, sampler: Sampler, manifest: Manifest, on_gpu: bool) -> list[PendingCall]:
    """Describes each step of one pass to the batching policy."""
    params, chunks = sampler.params, manifest.architecture.chunks_to_batch_by(job)
    size = params.padded_size
    references = tuple(
        size if photo is None else manifest.architecture.padded((photo.shape[1], photo.shape[0]))
        for photo in job.reference_images
    )
    # They are of a few kinds at most: with or without guidance, and cached or not.
    by_call = {
        call: PendingCall(
            call.graph,
            call.batch_size,
            params.denoiser_area,
            batch_key=(call.graph, size, chunks, references),
            max_jobs=max_images_per_call(manifest, call.graph, size, chunks, on_gpu, params.reference_area),
        )
        for call in set(sampler.calls)
    }
    return [by_call[call] for call in sampler.calls]
