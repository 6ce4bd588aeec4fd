"""The stages that train the demo model, which is a Stable Diffusion pipeline."""

import random
from collections.abc import Callable

import torch
from diffusers import StableDiffusionPipeline
from PIL import Image
from torch import Tensor

from ...pipeline.request.sizes import Size
from .fitting import fit, fit_text_encoder
from .scenes import LOOSE, SCENES, TIDY, draw_clutter, draw_scene
from .training_data import PROMPTS, SIDES, any_prompt, any_size, as_pixels, latent_pool

_SMALL_SIDES = (32, 40, 48, 64)


def _often_large_size(rng: random.Random) -> Size:
    chance = rng.random()
    if chance < 0.2:
        return 128, 128
    if chance < 0.5:
        return rng.choice(SIDES[-5:]), rng.choice(SIDES[-5:])
    return any_size(rng)


def _often_small_size(rng: random.Random) -> Size:
    """The VAE trains mostly on small images: they have more edge per pixel, and edges are what is hard."""
    if rng.random() < 0.2:
        return any_size(rng)
    return rng.choice(_SMALL_SIDES), rng.choice(_SMALL_SIDES)


def _scene_or_clutter(size: Size, rng: random.Random) -> Image.Image:
    if rng.random() < 0.25:
        return draw_clutter(size, rng)
    return draw_scene(rng.choice(SCENES), size, rng)


def _encode_text(pipeline: StableDiffusionPipeline, prompts: list[str]) -> Tensor:
    tokens = pipeline.tokenizer(prompts, padding="max_length", return_tensors="pt")
    return pipeline.text_encoder(tokens.input_ids)[0]


def train_text_encoder(pipeline: StableDiffusionPipeline, rng: random.Random) -> None:
    """Teaches the padding tokens to sum up the prompt, as CLIP's do."""
    fit_text_encoder(pipeline.text_encoder, lambda prompts: _encode_text(pipeline, prompts)[:, 8:], rng)


def train_vae(pipeline: StableDiffusionPipeline, rng: random.Random) -> None:
    vae = pipeline.vae

    def batch_loss() -> Tensor:
        size = _often_small_size(rng)
        count = max(2, 24_000 // (size[0] * size[1]))
        pixels = as_pixels([_scene_or_clutter(size, rng) for _ in range(count)])
        posterior = vae.encode(pixels).latent_dist
        # The added noise teaches the decoder to forgive the UNet's small errors.
        latents = posterior.sample() + torch.randn_like(posterior.mean) * torch.rand(count, 1, 1, 1) * 0.2
        error = vae.decode(latents).sample - pixels
        divergence = posterior.kl().mean() / posterior.mean[0].numel()
        return error.abs().mean() + 2 * error.square().mean() + 0.004 * divergence

    fit("VAE", vae, batch_loss, steps=6000, rate=3e-3)
    with torch.no_grad():
        latents = vae.encode(as_pixels([draw_scene(scene, (64, 64), rng) for scene in SCENES])).latent_dist.mean
    vae.register_to_config(scaling_factor=round(1 / latents.std().item(), 4))


def _denoising_loss(pipeline: StableDiffusionPipeline, rng: random.Random, pool: list[Tensor]) -> Callable[[], Tensor]:
    """Returns a function that computes the UNet's loss on a random batch from the pool."""
    with torch.no_grad():
        embeddings = dict(zip(PROMPTS, _encode_text(pipeline, PROMPTS), strict=True))

    def batch_loss() -> Tensor:
        latents = rng.choice(pool)
        indices = rng.sample(range(len(SCENES)), min(32, 2600 // latents[0, 0].numel()))
        clean = latents[indices]
        text = torch.stack([embeddings[any_prompt(SCENES[index], rng)] for index in indices])
        # The shape is settled at high noise, so lean that way.
        timesteps = (torch.rand(len(indices)) ** 0.75 * 1000).long().clamp(max=999)
        signal = pipeline.scheduler.alphas_cumprod[timesteps].view(-1, 1, 1, 1)
        # Offset noise stops the model from reading the background out of the first noise's mean.
        noise = torch.randn_like(clean) + 0.1 * torch.randn(len(indices), clean.shape[1], 1, 1)
        predicted = pipeline.unet(signal.sqrt() * clean + (1 - signal).sqrt() * noise, timesteps, text).sample
        # Weighted as v-prediction would be: a plain noise loss barely sees what is drawn at high noise.
        return ((predicted - noise).square() / signal.clamp(min=0.02)).mean()

    return batch_loss


def train_unet(pipeline: StableDiffusionPipeline, rng: random.Random) -> None:
    pool = latent_pool(pipeline.vae, rng, any_size, LOOSE)
    fit("UNet", pipeline.unet, _denoising_loss(pipeline, rng, pool), steps=12_000, rate=2e-3)


def polish_unet(pipeline: StableDiffusionPipeline, rng: random.Random) -> None:
    """Trains the UNet further on large shapes with less jitter, since they otherwise come out lopsided."""
    pool = latent_pool(pipeline.vae, rng, _often_large_size, TIDY)
    fit("polish", pipeline.unet, _denoising_loss(pipeline, rng, pool), steps=3000, rate=1.5e-3)


STAGES = {"text": train_text_encoder, "vae": train_vae, "unet": train_unet, "polish": polish_unet}
