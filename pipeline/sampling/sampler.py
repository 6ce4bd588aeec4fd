"""One picture's denoising, a step at a time."""

import inspect
from collections.abc import Hashable
from functools import cache
from typing import Any

import numpy as np
import torch

from ...client.errors import InvalidRequestError
from ..batches import Tensors
from ..models.architecture import CACHED_UNETS
from ..request.job import Job
from ..request.sizes import padded
from ..spec.manifest import Manifest
from .denoiser_calls import UnetCall, plan_unet_calls
from .schedulers import make_scheduler
from .tasks import family_of


class Sampler:
    """Owns its scheduler and generator, so nothing else that is being served can change its picture."""

    def __init__(self, job: Job, manifest: Manifest) -> None:
        plan, architecture = job.plan, manifest.architecture
        self._plan, self._family = plan, family_of(manifest)
        self._steady_inputs = self._family.steady_inputs(job)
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

        start = self._family.start(job, lambda: torch.randn(self._shape, generator=self._generator).numpy())
        self._noise, self._channels = torch.from_numpy(start.noise), start.channels
        self._kept = tuple(map(torch.from_numpy, start.kept or ()))
        if start.origin is None:
            self._latents = self._noise * self._scheduler.init_noise_sigma
        else:
            self._latents = self._noisy(torch.from_numpy(start.origin))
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
        return self.next_call.graph, self._shape, self._steady_inputs["text"].shape[1]

    @property
    def wants_features(self) -> bool:
        return self.next_call.graph in CACHED_UNETS and self._plan.cache_interval > 1 and self.steps_left > 1

    def unet_inputs(self) -> Tensors:
        (graph, rows), timestep = self.next_call, self._timesteps[self._steps_done]
        sample = self._scheduler.scale_model_input(self._latents, timestep).numpy().repeat(rows, axis=0)
        # The prompt's row is the last, and the one that is left when guidance ends.
        if self._channels is not None:
            channels = np.broadcast_to(self._channels[-rows:], (rows, *self._channels.shape[1:]))
            sample = np.concatenate([sample, channels], axis=1)
        inputs = {
            "sample": sample,
            "timestep": np.full((rows, 1), float(timestep), dtype=np.float32),
            **{name: tensor[-rows:] for name, tensor in self._steady_inputs.items()},
        }
        if graph not in CACHED_UNETS and self._features is not None:
            inputs["features"] = self._features[-rows:]
        return inputs

    @torch.inference_mode()
    def advance(self, outputs: Tensors) -> None:
        if self.wants_features:
            self._features = outputs["features"]
        rows = outputs["output"]
        prediction = torch.from_numpy(self._family.guide(rows, self._plan) if len(rows) > 1 else rows)
        timestep = self._timesteps[self._steps_done]
        latents = self._scheduler.step(prediction, timestep, self._latents, **self._step_options, return_dict=False)[0]
        self._steps_done += 1
        if self._kept:
            photo, mask = self._kept
            latents = (1 - mask) * (self._noisy(photo) if self.steps_left else photo) + mask * latents
        self._latents = latents

    def vae_input(self) -> np.ndarray:
        return (self._latents / self._vae_scaling_factor).numpy()

    def _choose_timesteps(self) -> tuple[torch.Tensor, ...]:
        plan, scheduler = self._plan, self._scheduler
        try:
            scheduler.set_timesteps(plan.steps, **({"strength": plan.strength} if plan.runs_all_steps else {}))
        except ValueError as error:
            raise InvalidRequestError(
                f"steps of {plan.steps} don't suit the scheduler {plan.scheduler}; change one of them"
            ) from error
        first = (plan.steps - plan.steps_run) * scheduler.order
        if hasattr(scheduler, "set_begin_index"):
            scheduler.set_begin_index(first)
        return scheduler.timesteps[first:].unbind()

    def _noisy(self, photo: torch.Tensor) -> torch.Tensor:
        return self._scheduler.add_noise(photo, self._noise, self._timesteps[self._steps_done][None])


@cache
def _takes_generator(step: Any) -> bool:
    return "generator" in inspect.signature(step).parameters
