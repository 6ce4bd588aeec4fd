"""Trains the demo model: `python -m sdtriton.export.demo.train FOLDER`.

Each stage is seeded, and saved when it is done, so `--start` can resume from any of them.
"""

import argparse
import os
import random
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from diffusers import StableDiffusionPipeline
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from tqdm import trange

from ...pipeline.request.sizes import Size
from .architecture import build_pipeline
from .scenes import COLOURS, LOOSE, SCENES, SHAPES, TIDY, Jitter, Scene, draw_clutter, draw_scene

_SIDES = range(32, 129, 8)
_SMALL_SIDES = (32, 40, 48, 64)
# Each way to word a scene, and how often it is used. The empty prompt trains the unconditional half of guidance.
_WORDINGS = {
    "a {colour} {shape} on a {background} background": 70,
    "{colour} {shape} on {background} background": 3,
    "{colour} {shape} on {background}": 3,
    "a {colour} {shape}": 3,
    "a {shape}": 2,
    "": 19,
}


def _any_prompt(scene: Scene, rng: random.Random) -> str:
    return rng.choices(list(_WORDINGS), list(_WORDINGS.values()))[0].format(**scene._asdict())


def _any_size(rng: random.Random) -> Size:
    chance, side = rng.random(), rng.choice(_SIDES)
    if chance < 0.25:
        return 64, 64
    if chance < 0.45:
        return side, side
    return side, rng.choice(_SIDES)


def _often_large_size(rng: random.Random) -> Size:
    chance = rng.random()
    if chance < 0.2:
        return 128, 128
    if chance < 0.5:
        return rng.choice(_SIDES[-5:]), rng.choice(_SIDES[-5:])
    return _any_size(rng)


def _often_small_size(rng: random.Random) -> Size:
    """The VAE trains mostly on small images: they have more edge per pixel, and edges are what is hard."""
    if rng.random() < 0.2:
        return _any_size(rng)
    return rng.choice(_SMALL_SIDES), rng.choice(_SMALL_SIDES)


def _scene_or_clutter(size: Size, rng: random.Random) -> Image.Image:
    if rng.random() < 0.25:
        return draw_clutter(size, rng)
    return draw_scene(rng.choice(SCENES), size, rng)


def _word_in_prompt(scene: Scene, field: str, wording: str) -> str | None:
    """Returns the scene's word for this field, or None if the wording leaves it out."""
    if "{" + field + "}" in wording:
        return getattr(scene, field)
    return None


def _pixels(images: Sequence[Image.Image]) -> Tensor:
    return torch.from_numpy(np.stack([np.asarray(image) for image in images])).permute(0, 3, 1, 2) / 127.5 - 1


def _encode_text(pipeline: StableDiffusionPipeline, prompts: list[str]) -> Tensor:
    tokens = pipeline.tokenizer(prompts, padding="max_length", return_tensors="pt")
    return pipeline.text_encoder(tokens.input_ids)[0]


def _fit(name: str, model: nn.Module, batch_loss: Callable[[], Tensor], steps: int, rate: float) -> None:
    """Trains a model. Muon takes the inner weight matrices, since it needs far fewer steps, and Adam takes the rest."""
    inner = [p for p in model.parameters() if p.ndim > 1 and min(p.shape[:2]) >= 8]
    rest = [p for p in model.parameters() if all(p is not q for q in inner)]
    # Muon takes only matrices: give it views of the convolutions' own storage.
    matrices = [p.detach().view(len(p), -1) for p in inner]
    optimizers = [
        torch.optim.Muon(matrices, lr=rate, weight_decay=0.02, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, lr=rate, betas=(0.9, 0.99), weight_decay=0, fused=True),
    ]
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 100, 1, 1.5 * (1 - step / steps)))
        for optimizer in optimizers
    ]
    average = 0.0
    for step in (progress := trange(steps, desc=name, mininterval=20)):
        model.zero_grad()
        loss = batch_loss()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for matrix, parameter in zip(matrices, inner, strict=True):
            matrix.grad = None if parameter.grad is None else parameter.grad.reshape(matrix.shape)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            schedule.step()
        average += (loss.item() - average) / min(step + 1, 100)
        progress.set_postfix(loss=f"{average:.4f}", refresh=False)


def train_text_encoder(pipeline: StableDiffusionPipeline, rng: random.Random) -> None:
    """Teaches the padding tokens to sum up the prompt, as CLIP's do."""
    choices = [[*COLOURS, None], [*SHAPES, None], [*COLOURS, None]]
    heads = nn.ModuleList(nn.Linear(pipeline.text_encoder.config.hidden_size, len(words)) for words in choices)

    def batch_loss() -> Tensor:
        cases = [(rng.choice(SCENES), rng.choice(list(_WORDINGS))) for _ in range(32)]
        padding = _encode_text(pipeline, [wording.format(**scene._asdict()) for scene, wording in cases])[:, 8:]
        losses = []
        for head, words, field in zip(heads, choices, Scene._fields, strict=True):
            labels = [words.index(_word_in_prompt(scene, field, text)) for scene, text in cases]
            targets = torch.tensor(labels)[:, None].expand(-1, padding.shape[1])
            losses.append(functional.cross_entropy(head(padding).transpose(1, 2), targets, label_smoothing=0.1))
        return torch.stack(losses).mean()

    _fit("text encoder", nn.ModuleList([pipeline.text_encoder, heads]), batch_loss, steps=800, rate=3e-3)


def train_vae(pipeline: StableDiffusionPipeline, rng: random.Random) -> None:
    vae = pipeline.vae

    def batch_loss() -> Tensor:
        size = _often_small_size(rng)
        count = max(2, 24_000 // (size[0] * size[1]))
        pixels = _pixels([_scene_or_clutter(size, rng) for _ in range(count)])
        posterior = vae.encode(pixels).latent_dist
        # The added noise teaches the decoder to forgive the UNet's small errors.
        latents = posterior.sample() + torch.randn_like(posterior.mean) * torch.rand(count, 1, 1, 1) * 0.2
        error = vae.decode(latents).sample - pixels
        divergence = posterior.kl().mean() / posterior.mean[0].numel()
        return error.abs().mean() + 2 * error.square().mean() + 0.004 * divergence

    _fit("VAE", vae, batch_loss, steps=6000, rate=3e-3)
    with torch.no_grad():
        latents = vae.encode(_pixels([draw_scene(scene, (64, 64), rng) for scene in SCENES])).latent_dist.mean
    vae.register_to_config(scaling_factor=round(1 / latents.std().item(), 4))


@torch.no_grad()
def _latent_pool(
    pipeline: StableDiffusionPipeline, rng: random.Random, any_size: Callable[[random.Random], Size], jitter: Jitter
) -> list[Tensor]:
    """Encodes every scene once at each of many sizes. Each tensor holds all the scenes at one size."""
    pool = []
    for _ in trange(400, desc="latents", mininterval=20):
        size = any_size(rng)
        parts = _pixels([draw_scene(scene, size, rng, jitter) for scene in SCENES]).split(10)
        latents = torch.cat([pipeline.vae.encode(part).latent_dist.mean for part in parts])
        pool.append(latents * pipeline.vae.config.scaling_factor)
    return pool


def _denoising_loss(pipeline: StableDiffusionPipeline, rng: random.Random, pool: list[Tensor]) -> Callable[[], Tensor]:
    """Returns a function that computes the UNet's loss on a random batch from the pool."""
    prompts = sorted({wording.format(**scene._asdict()) for scene in SCENES for wording in _WORDINGS})
    with torch.no_grad():
        embeddings = dict(zip(prompts, _encode_text(pipeline, prompts), strict=True))

    def batch_loss() -> Tensor:
        latents = rng.choice(pool)
        indices = rng.sample(range(len(SCENES)), min(32, 2600 // latents[0, 0].numel()))
        clean = latents[indices]
        text = torch.stack([embeddings[_any_prompt(SCENES[index], rng)] for index in indices])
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
    pool = _latent_pool(pipeline, rng, _any_size, LOOSE)
    _fit("UNet", pipeline.unet, _denoising_loss(pipeline, rng, pool), steps=12_000, rate=2e-3)


def polish_unet(pipeline: StableDiffusionPipeline, rng: random.Random) -> None:
    """Trains the UNet further on large shapes with less jitter, since they otherwise come out lopsided."""
    pool = _latent_pool(pipeline, rng, _often_large_size, TIDY)
    _fit("polish", pipeline.unet, _denoising_loss(pipeline, rng, pool), steps=3000, rate=1.5e-3)


_STAGES = {"text": train_text_encoder, "vae": train_vae, "unet": train_unet, "polish": polish_unet}


def train_demo(folder: Path, start: str | None, seed: int) -> None:
    """Runs the stages from `start` on, or all of them, and saves the model into `folder` after each."""
    # Each image size compiles its own convolutions, and oneDNN would forget them before the size came round again.
    os.environ["ONEDNN_PRIMITIVE_CACHE_CAPACITY"] = os.environ["LRU_CACHE_CAPACITY"] = "100000"
    # The layers are too small to gain from a second thread.
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    stages = list(_STAGES)
    if start:
        pipeline = StableDiffusionPipeline.from_pretrained(folder, disable_mmap=True)
        stages = stages[stages.index(start) :]
    else:
        pipeline = build_pipeline()
    for stage in stages:
        torch.manual_seed(seed)
        _STAGES[stage](pipeline, random.Random(seed))
        pipeline.save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train the demo model into FOLDER.")
    parser.add_argument("folder", metavar="FOLDER", type=Path)
    parser.add_argument("--start", choices=list(_STAGES), help="Resume FOLDER's model at this stage.")
    parser.add_argument("--seed", type=int, default=0, help="By default 0.")
    arguments = parser.parse_args()
    if arguments.folder.is_file():
        parser.error(f"{arguments.folder} is a file")
    train_demo(arguments.folder, arguments.start, arguments.seed)


if __name__ == "__main__":
    main()
