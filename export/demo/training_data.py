"""Random prompts, sizes and latents for the demo models to train on."""

import random
from collections.abc import Callable, Sequence

import numpy as np
import torch
from diffusers import AutoencoderKL
from PIL import Image
from torch import Tensor
from tqdm import trange

from ...pipeline.request.sizes import Size
from .scenes import SCENES, Jitter, Scene, draw_scene

SIDES = range(32, 129, 8)
# Each way to word a scene, and how often it is used. The empty prompt trains the unconditional half of guidance.
WORDINGS = {
    "a {colour} {shape} on a {background} background": 70,
    "{colour} {shape} on {background} background": 3,
    "{colour} {shape} on {background}": 3,
    "a {colour} {shape}": 3,
    "a {shape}": 2,
    "": 19,
}
PROMPTS = sorted({wording.format(**scene._asdict()) for scene in SCENES for wording in WORDINGS})


def any_prompt(scene: Scene, rng: random.Random) -> str:
    return rng.choices(list(WORDINGS), list(WORDINGS.values()))[0].format(**scene._asdict())


def any_size(rng: random.Random, sides: Sequence[int] = SIDES) -> Size:
    chance, side = rng.random(), rng.choice(sides)
    if chance < 0.25:
        return 64, 64
    if chance < 0.45:
        return side, side
    return side, rng.choice(sides)


def as_pixels(images: Sequence[Image.Image]) -> Tensor:
    return torch.from_numpy(np.stack([np.asarray(image) for image in images])).permute(0, 3, 1, 2) / 127.5 - 1


@torch.no_grad()
def latent_pool(
    vae: AutoencoderKL, rng: random.Random, choose_size: Callable[[random.Random], Size], jitter: Jitter
) -> list[Tensor]:
    """Encodes every scene once at each of many sizes. Each tensor holds all the scenes at one size."""
    pool = []
    for _ in trange(400, desc="latents", mininterval=20):
        size = choose_size(rng)
        parts = as_pixels([draw_scene(scene, size, rng, jitter) for scene in SCENES]).split(10)
        latents = torch.cat([vae.encode(part).latent_dist.mean for part in parts])
        pool.append((latents - (vae.config.shift_factor or 0)) * vae.config.scaling_factor)
    return pool
