"""One picture's denoising, a step at a time.

It follows diffusers' three pipelines, down to the order in which they draw random numbers.
"""

import inspect
from functools import cache
from typing import Any

import numpy as np
import torch

from ..client.errors import InvalidRequestError
from .job import Job
from .manifest import Manifest
from .pictures import repeat_edges
from .schedulers import make_scheduler
from .sizes import padded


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
        self._steps_done = 0

        self.size = width, height = padded(plan.size)
        self.rows, self.area = len(self._text), plan.area
        scale = architecture.vae_scale
        self._shape = (1, architecture.latent_channels, height // scale, width // scale)
        # Samplers with equal keys can share a call to the UNet.
        self.batch_key = (self._shape, self._text.shape[1])

        if plan.strength is not None:
            mean, log_variance = torch.tensor(job.arrays["moments"]).chunk(2, dim=1)
            spread = torch.exp(0.5 * log_variance.clamp(-30, 20))
            self._photo = architecture.vae_scaling_factor * (mean + spread * self._draw_noise())
        self._noise = self._draw_noise()
        self._mask = None
        if "mask" in job.arrays:
            self._mask = torch.tensor(repeat_edges(job.arrays["mask"])[::scale, ::scale], dtype=torch.float32)
            self._draw_noise()  # diffusers samples the masked photo too, though a 4-channel UNet never sees it.
        if plan.strength is None or (plan.strength == 1 and self._mask is not None):
            self._latents = self._noise * self._scheduler.init_noise_sigma
        else:
            self._latents = self._noisy_photo()
        self._vae_scaling_factor = architecture.vae_scaling_factor

    @property
    def steps_left(self) -> int:
        return len(self._timesteps) - self._steps_done

    def unet_inputs(self) -> dict[str, np.ndarray]:
        """One row, or with guidance two: the negative prompt's, then the prompt's."""
        rows, timestep = self.rows, self._timesteps[self._steps_done]
        sample = self._scheduler.scale_model_input(self._latents, timestep)
        return {
            "sample": sample.numpy().repeat(rows, axis=0),
            "timestep": np.full((rows, 1), float(timestep), dtype=np.float32),
            "text": self._text,
        }

    @torch.inference_mode()
    def advance(self, unet_output: np.ndarray) -> None:
        if self._plan.guided:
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
