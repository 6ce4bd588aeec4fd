"""Gives diffusers' scheduler for flow matching the methods that its other schedulers have."""

from diffusers import FlowMatchEulerDiscreteScheduler
from torch import Tensor


class FlowMatchScheduler(FlowMatchEulerDiscreteScheduler):
    """In flow matching the latents are a plain mix of image and noise, so nothing needs scaling."""

    init_noise_sigma = 1.0

    def scale_model_input(self, sample: Tensor, timestep: Tensor) -> Tensor:
        return sample

    def add_noise(self, sample: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
        return self.scale_noise(sample, timesteps, noise)
