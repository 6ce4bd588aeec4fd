"""The stages that train the demo transformer, which is a Z-Image pipeline with the demo model's VAE."""

import random
from functools import partial

import torch
from diffusers import ZImagePipeline
from torch import Tensor

from .fitting import fit, fit_text_encoder
from .scenes import SCENES, TIDY
from .training_data import PROMPTS, any_prompt, any_size, latent_pool

# A patch is 16 px.
_SIDES = range(48, 129, 16)
# The chat template's, after the prompt.
_CLOSING_TOKENS = 5


def _encode_text(pipeline: ZImagePipeline, prompts: list[str]) -> list[Tensor]:
    # A copy, since diffusers overwrites the list.
    return pipeline.encode_prompt(list(prompts), do_classifier_free_guidance=False, max_sequence_length=32)[0]


def train_text_encoder(pipeline: ZImagePipeline, rng: random.Random) -> None:
    def last_tokens(prompts: list[str]) -> Tensor:
        return torch.stack([tokens[-_CLOSING_TOKENS:] for tokens in _encode_text(pipeline, prompts)])

    fit_text_encoder(pipeline.text_encoder, last_tokens, rng)


def train_transformer(pipeline: ZImagePipeline, rng: random.Random) -> None:
    """Flow matching: from a mix of an image and noise, the transformer predicts the way from the noise to the image."""
    pool = latent_pool(pipeline.vae, rng, partial(any_size, sides=_SIDES), TIDY)
    with torch.no_grad():
        embeddings = dict(zip(PROMPTS, _encode_text(pipeline, PROMPTS), strict=True))

    def batch_loss() -> Tensor:
        latents = rng.choice(pool)
        indices = rng.sample(range(len(SCENES)), 20)
        clean = latents[indices]
        text = [embeddings[any_prompt(SCENES[index], rng)] for index in indices]
        # The shape is settled at high noise, so lean that way.
        noise_share, noise = torch.rand(len(indices)) ** 0.6, torch.randn_like(clean)
        noisy = torch.lerp(clean, noise, noise_share.view(-1, 1, 1, 1))
        predicted = torch.stack(pipeline.transformer(list(noisy[:, :, None]), 1 - noise_share, text).sample)
        return (predicted[:, :, 0] - (clean - noise)).square().mean()

    fit("transformer", pipeline.transformer, batch_loss, steps=6000, rate=3e-3)


STAGES = {"text": train_text_encoder, "transformer": train_transformer}
