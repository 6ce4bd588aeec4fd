"""Works out the clean latents that a denoiser's prediction implies. Most schedulers do too, but keep them private."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from .flow_matching import FlowMatchScheduler

# With zero terminal SNR the first latents hold no image at all.
_LEAST_SIGNAL = 1e-4


def remove_noise(sample: Tensor, prediction: Tensor, timestep: float, scheduler: Any) -> Tensor:
    """`sample` is the noisy latents as the denoiser was given them."""
    if isinstance(scheduler, FlowMatchScheduler):
        return sample - timestep / scheduler.config.num_train_timesteps * prediction
    if scheduler.config.prediction_type == "sample":
        return prediction
    # Some schedulers stop between the timesteps of training.
    alphas = scheduler.alphas_cumprod.numpy()
    alpha = float(np.interp(timestep, np.arange(len(alphas)), alphas))
    signal, noise = math.sqrt(alpha), math.sqrt(1 - alpha)
    if scheduler.config.prediction_type == "v_prediction":
        return signal * sample - noise * prediction
    return (sample - noise * prediction) / max(signal, _LEAST_SIGNAL)
