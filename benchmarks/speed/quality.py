"""What each optimisation costs, on the demo model: whether prompts are still followed, and the PSNR."""

import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import Any

from PIL import Image

from sdtriton.client import Client
from sdtriton.export.demo import MODEL_FOLDER
from sdtriton.export.demo.reading import see
from sdtriton.export.demo.scenes import SCENES, draw_scene
from sdtriton.ops.options import print_progress
from sdtriton.tuning.search.quality import compare, mean_quality

from ..processes import new_process
from .precisions import lower_precisions
from .request import BOTH, OPTIMISATIONS
from .serving import Figures, export, serving

# Each prompt once at each.
_SIZES = ((64, 64), (96, 72), (128, 128))
_DISTILLING_STEPS = 1500


def measure_quality(folder: Path) -> Figures:
    repository, tiny_vae = export(MODEL_FOLDER, folder / "demo-models"), folder / "demo-tiny-vae"
    if not tiny_vae.exists():
        print_progress("Teaching a tiny autoencoder to decode the demo model's latents")
        with new_process() as process:
            process.submit(_distil_decoder, tiny_vae).result()
    export(MODEL_FOLDER, repository, "tiny", "--vae", str(tiny_vae))
    runs = {"sd": OPTIMISATIONS, "tiny": {"with both and a tiny autoencoder": BOTH}}
    for precision in lower_precisions():
        export(MODEL_FOLDER, repository, precision, "--precision", precision)
        runs[precision] = {precision: {}}
    return score_runs(repository, runs)


def score_runs(repository: Path, runs: dict[str, dict[str, dict[str, Any]]]) -> Figures:
    """`runs` has, for each pipeline, the inputs of each optimisation. The first of all is the exact one."""
    figures: Figures = {}
    exact: list[Image.Image] = []
    for name, optimisations in runs.items():
        with serving(repository, name) as client:
            for optimisation, inputs in optimisations.items():
                pictures = _generate_all(client, inputs)
                exact = exact or pictures
                followed = [see(picture) == SCENES[index % len(SCENES)] for index, picture in enumerate(pictures)]
                figures[f"{optimisation}: prompts followed, %"] = 100 * fmean(followed)
                if pictures is not exact:
                    quality = mean_quality(list(map(compare, pictures, exact)))
                    figures |= {f"{optimisation}: PSNR, dB": quality.psnr, f"{optimisation}: SSIM": quality.ssim}
    return figures


def _generate_all(client: Client, inputs: dict[str, Any]) -> list[Image.Image]:
    def draw(seed: int) -> Image.Image:
        (width, height), scene = _SIZES[seed // len(SCENES)], SCENES[seed % len(SCENES)]
        return client.generate(scene.prompt, seed=seed, width=width, height=height, **inputs).image

    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(draw, range(len(_SIZES) * len(SCENES))))


def _distil_decoder(folder: Path) -> None:
    """Only the decoder, since text-to-image never encodes."""
    import numpy as np
    import torch
    from diffusers import AutoencoderKL, AutoencoderTiny

    torch.manual_seed(0)
    rng, teacher = random.Random(0), AutoencoderKL.from_pretrained(MODEL_FOLDER / "vae").requires_grad_(False)
    widths, blocks = (16,) * 4, (1,) * 4
    student = AutoencoderTiny(3, 3, widths, widths, num_encoder_blocks=blocks, num_decoder_blocks=(2, 2, 1, 1))
    optimizer = torch.optim.Adam(student.decoder.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, total_steps=_DISTILLING_STEPS, pct_start=0.1)
    for _ in range(_DISTILLING_STEPS):
        side = rng.choice((48, 64, 64, 96))
        scenes = np.stack([np.asarray(draw_scene(rng.choice(SCENES), (side, side), rng)) for _ in range(6)])
        latents = teacher.encode(torch.from_numpy(scenes).permute(0, 3, 1, 2) / 127.5 - 1).latent_dist.sample()
        decoded = student.decode(latents * teacher.config.scaling_factor).sample
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(decoded, teacher.decode(latents).sample).backward()
        torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    student.save_pretrained(folder)
