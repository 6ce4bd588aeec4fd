"""One picture's denoising, a step at a time.

It follows diffusers' three pipelines, down to the order in which they draw random numbers.
"""

import inspect
from collections.abc import Hashable
from functools import cache
from typing import Any

import numpy as np
import torch

from ..client.errors import InvalidRequestError
from .batches import Tensors
from .job import Job
from .manifest import Manifest
from .pictures import repeat_edges
from .schedulers import make_scheduler
from .sizes import padded
from .unet_calls import UnetCall, plan_unet_calls


class Sampler:
    """Owns its scheduler and generator, so nothing else that is being served can change its picture."""

    def __init__(self, job: Job, manifest: Manifest) -> None:
        plan, architecture = job.plan, manifest.architecture
        self._plan = plan
        self._text = job.arrays["text"]
        self._generator = torch.Generator("cpu").manual_seed(plan.seed)
        self._scheduler = make_scheduler(plan.scheduler, manifest)
        self._step_options = {"generator": self._generator} if _takes_generator(type(self._scheduler).step) else {}
        self._timesteps = self._choose_timesteps()
        self.calls = plan_unet_calls(plan, manifest, len(self._timesteps))
        self._steps_done = 0
        self._features: np.ndarray | None = None

        self.size = width, height = padded(plan.size)
        self.area = plan.area
        scale = architecture.vae_scale
        self._shape = (1, architecture.latent_channels, height // scale, width // scale)

        if plan.strength is not None and architecture.has_tiny_vae:
            self._photo = architecture.vae_scaling_factor * torch.tensor(job.arrays["moments"])
        elif plan.strength is not None:
            mean, log_variance = torch.tensor(job.arrays["moments"]).chunk(2, dim=1)
            spread = torch.exp(0.5 * log_variance.clamp(-30, 20))
            self._photo = architecture.vae_scaling_factor * (mean + spread * self._draw_noise())
        self._noise = self._draw_noise()
        self._mask = None
        if "mask" in job.arrays:
            self._mask = torch.tensor(repeat_edges(job.arrays["mask"])[::scale, ::scale], dtype=torch.float32)
            if not architecture.has_tiny_vae:
                self._draw_noise()  # diffusers samples the masked photo too, though a 4-channel UNet never sees it.
        if plan.strength is None or (plan.strength == 1 and self._mask is not None):
            self._latents = self._noise * self._scheduler.init_noise_sigma
        else:
            self._latents = self._noisy_photo()
        self._vae_scaling_factor = architecture.vae_scaling_factor

    @property
    def steps_left(self) -> int:
        return len(self._timesteps) - self._steps_done

    @property
    def calls_left(self) -> list[UnetCall]:
        return self.calls[self._steps_done :]

    @property
    def next_call(self) -> UnetCall:
        return self.calls[self._steps_done]

    @property
    def batch_key(self) -> Hashable:
        """Samplers with equal keys can share their next call."""
        return self.next_call.graph, self._shape, self._text.shape[1]

    @property
    def wants_features(self) -> bool:
        return self.next_call.graph == "unet" and self._plan.cache_interval > 1 and self.steps_left > 1

    def unet_inputs(self) -> Tensors:
        (graph, rows), timestep = self.next_call, self._timesteps[self._steps_done]
        sample = self._scheduler.scale_model_input(self._latents, timestep)
        # The prompt's row is the last, and the one that is left when guidance ends.
        inputs = {
            "sample": sample.numpy().repeat(rows, axis=0),
            "timestep": np.full((rows, 1), float(timestep), dtype=np.float32),
            "text": self._text[-rows:],
        }
        if graph == "unet_cached" and self._features is not None:
            inputs["features"] = self._features[-rows:]
        return inputs

    @torch.inference_mode()
    def advance(self, outputs: Tensors) -> None:
        if self.wants_features:
            self._features = outputs["features"]
        unet_output = outputs["output"]
        if len(unet_output) == 2:
            # In numpy, whose operations cost a third of torch's at this size.
            negative, positive = unet_output[:1], unet_output[1:]
            unet_output = negative + np.float32(self._plan.guidance_scale) * (positive - negative)
        prediction = torch.from_numpy(unet_output)
        timestep = self._timesteps[self._steps_done]
        latents = self._scheduler.step(prediction, timestep, self._latents, **self._step_options, return_dict=False)[0]
        self._steps_done += 1
        if self._mask is not None:
            kept = self._noisy_photo() if self.steps_left else self._photo
            latents = (1 - self._mask) * kept + self._mask * latents
        self._latents = latents

    def vae_input(self) -> np.ndarray:
        return (self._latents / self._vae_scaling_factor).numpy()

    def _choose_timesteps(self) -> tuple[torch.Tensor, ...]:
        plan, scheduler = self._plan, self._scheduler
        try:
            scheduler.set_timesteps(plan.steps)
        except ValueError as error:
            raise InvalidRequestError(
                f"steps of {plan.steps} don't suit the scheduler {plan.scheduler}; change one of them"
            ) from error
        first = (plan.steps - plan.steps_run) * scheduler.order
        if hasattr(scheduler, "set_begin_index"):
            scheduler.set_begin_index(first)
        return scheduler.timesteps[first:].unbind()

    def _noisy_photo(self) -> torch.Tensor:
        return self._scheduler.add_noise(self._photo, self._noise, self._timesteps[self._steps_done][None])

    def _draw_noise(self) -> torch.Tensor:
        return torch.randn(self._shape, generator=self._generator)


@cache
def _takes_generator(step: Any) -> bool:
    return "generator" in inspect.signature(step).parameters
