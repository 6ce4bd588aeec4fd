"""Denoises one image, a step at a time."""

import inspect
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ...client.errors import InvalidRequestError
from ..calls import GraphCall
from ..engines import OUTPUT, OUTPUT_AND_FEATURES, Tensors
from ..engines.device import Device
from ..request.hires import passes_of
from ..request.params import GenerationParams
from ..spec.manifest import Manifest
from .clean_estimate import remove_noise
from .denoiser_calls import DenoiserCall, list_denoiser_calls
from .host_coefficients import HostCoefficients
from .schedulers import make_scheduler, set_timesteps
from .tasks import task_of


class Sampler:
    """Holds one pass's latents. Call `start`, and then `next_call` and `advance` in turn until no steps are left.

    It has its own scheduler and random generator, so nothing else that is being served can change its image. It holds
    nothing on the device until `start`, and never waits for the device.
    """

    def __init__(self, params: GenerationParams, manifest: Manifest, device: Device) -> None:
        self.params, self._architecture, self._device = params, manifest.architecture, device
        self.task = task_of(params, manifest.architecture)
        # On the CPU, so that a seed gives the same image on any device.
        self._generator = torch.Generator("cpu").manual_seed(params.seed)
        self._scheduler = make_scheduler(params.scheduler, manifest)
        self._step_options = {}
        if _takes_generator(type(self._scheduler).step):
            self._step_options["generator"] = self._generator
        self._without_waits = nullcontext() if device.is_cpu else HostCoefficients(device)
        self._timesteps = self._choose_timesteps()
        self.calls = list_denoiser_calls(params, manifest, len(self._timesteps))
        self.steps_done = 0
        # The denoiser's inputs that come from the prompts. Set them before the first call, and whenever they change.
        self.conditioning: Tensors = {}
        self._features: Tensor | None = None

    @property
    def steps_left(self) -> int:
        return len(self.calls) - self.steps_done

    @property
    def calls_left(self) -> list[DenoiserCall]:
        return self.calls[self.steps_done :]

    def start(self, encoded_images: Tensors, latent_mask: Tensor | None) -> None:
        """Makes the first latents, from the VAE's output for each of the task's `images_to_encode`."""
        self._start = start = self.task.start(encoded_images, latent_mask, self._draw_noise)
        if start.init_latents is None:
            self.latents = start.noise * self._scheduler.init_noise_sigma
        else:
            self.latents = self._add_noise(start.init_latents)

    def next_call(self) -> GraphCall:
        """Returns the denoiser call of the next step."""
        (graph, batch_size), timestep = self.calls[self.steps_done], self._timesteps[self.steps_done]
        self._scaled_latents = self._scheduler.scale_model_input(self.latents, timestep)
        sample = self._scaled_latents.expand(batch_size, -1, -1, -1)
        # The prompt's entry is the last in the CFG batch, and the one that is left when guidance ends.
        if channels := self._start.extra_channels:
            sample = torch.cat(
                [sample, *(each[-batch_size:].expand(batch_size, -1, -1, -1) for each in channels)], dim=1
            )
        if batch_size < self.params.cfg_batch_size:
            self.conditioning = {name: tensor[-batch_size:] for name, tensor in self.conditioning.items()}
        inputs = self._architecture.step_inputs(sample, float(timestep)) | self.conditioning
        if self._architecture.is_cached(graph):
            assert self._features is not None
            inputs["features"] = self._features[-batch_size:]
        return GraphCall(graph, inputs, OUTPUT_AND_FEATURES if self._wants_features() else OUTPUT)

    def estimate_clean_latents(self, outputs: Tensors) -> Tensor:
        """Returns the latents that the denoiser's outputs point to. Call it before `advance`. It changes nothing."""
        timestep, prediction = self._timesteps[self.steps_done], self._guide(outputs)
        latents = remove_noise(self._scaled_latents, prediction, float(timestep), self._scheduler)
        if self._start.kept:
            init_latents, mask = self._start.kept
            return torch.lerp(init_latents, latents, mask)
        return latents

    def advance(self, outputs: Tensors) -> None:
        """Applies guidance to the denoiser's outputs, and takes the scheduler's step."""
        if self._wants_features():
            self._features = outputs["features"]
        timestep, prediction = self._timesteps[self.steps_done], self._guide(outputs)
        with self._without_waits:
            latents, *_ = self._scheduler.step(
                prediction, timestep, self.latents, **self._step_options, return_dict=False
            )
        self.steps_done += 1
        if self._start.kept:
            init_latents, mask = self._start.kept
            if self.steps_left:
                init_latents = self._add_noise(init_latents)
            latents = torch.lerp(init_latents, latents, mask)
        self.latents = latents
        if not self.steps_left:
            # They are large, and the VAE is about to need the memory.
            self._features, self.conditioning = None, {}

    def _guide(self, outputs: Tensors) -> Tensor:
        if len(outputs["output"]) > 1:
            return self.task.guide(outputs["output"])
        return outputs["output"]

    def _wants_features(self) -> bool:
        """Whether a cached step will reuse this call's deep features."""
        is_full = not self._architecture.is_cached(self.calls[self.steps_done].graph)
        return is_full and self.params.cache_interval > 1 and self.steps_left > 1

    def _choose_timesteps(self) -> tuple[Tensor, ...]:
        """Returns the timesteps to run. They stay on the host, where a scheduler can read one without a wait."""
        params, scheduler = self.params, self._scheduler
        options = self._architecture.schedule_options(params, scheduler.config)
        try:
            set_timesteps(scheduler, params.steps, **options)
        except ValueError as error:
            raise InvalidRequestError(
                f"steps of {params.steps} don't suit the scheduler {params.scheduler}; change one of them"
            ) from error
        first = (params.steps - params.steps_run) * scheduler.order
        if hasattr(scheduler, "set_begin_index"):
            scheduler.set_begin_index(first)
        return scheduler.timesteps[first:].unbind()

    def _draw_noise(self) -> Tensor:
        width, height = (side // self._architecture.vae_scale for side in self.params.padded_size)
        shape = (1, self._architecture.latent_channels, height, width)
        return self._device.upload(torch.randn(shape, generator=self._generator))

    def _add_noise(self, latents: Tensor) -> Tensor:
        with self._without_waits:
            return self._scheduler.add_noise(latents, self._start.noise, self._timesteps[self.steps_done][None])


def make_samplers(params: GenerationParams, manifest: Manifest, device: Device) -> list[Sampler]:
    """Returns a sampler for each of the image's passes."""
    return [Sampler(each, manifest, device) for each in passes_of(params, manifest)]


@cache
def _takes_generator(step: Any) -> bool:
    return "generator" in inspect.signature(step).parameters
