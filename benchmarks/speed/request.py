"""The overloaded user's own request, once in diffusers and once with each optimisation."""

import time
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from sdtriton.ops.options import print_progress
from sdtriton.pipeline.images.compositing import repeat_edges

from .. import sd15
from ..processes import new_process
from .serving import PROMPT, Figures, export, serving

_SIZE = (564, 705)
_SETTINGS: dict[str, Any] = {"steps": 30, "strength": 0.75, "seed": 1}
BOTH: dict[str, Any] = {"guidance_cutoff": 0.5, "cache_interval": 3}
OPTIMISATIONS: dict[str, dict[str, Any]] = {
    "exact": {},
    "guidance_cutoff 0.5": {"guidance_cutoff": 0.5},
    "cache_interval 3": {"cache_interval": 3},
    "both optimisations": BOTH,
}


def measure_request(folder: Path) -> Figures:
    model, photo = sd15.ensure(folder), Image.radial_gradient("L").resize(_SIZE).convert("RGB")
    repository = export(model, folder / "models")
    with new_process() as process:
        process.submit(_build_tiny_vae, folder / "tiny-vae").result()
    export(model, repository, "tiny", "--vae", str(folder / "tiny-vae"))
    with new_process() as process:
        print_progress("Running diffusers")
        eager, expected = process.submit(_run_diffusers, model, photo).result()
    figures = {"diffusers, s": eager}
    for name, optimisations in (("sd", OPTIMISATIONS), ("tiny", {"both and a tiny autoencoder": BOTH})):
        with serving(repository, name) as client:
            for optimisation, inputs in optimisations.items():
                print_progress(f"Running {optimisation}")
                start = time.perf_counter()
                picture = np.asarray(client.generate(PROMPT, init_image=photo, **_SETTINGS, **inputs).image)
                seconds = time.perf_counter() - start
                figures |= {f"{optimisation}, s": seconds, f"{optimisation}, times diffusers": eager / seconds}
                if not inputs:
                    figures["difference from diffusers, of 255"] = float(np.abs(picture.astype(int) - expected).max())
    return figures


def _build_tiny_vae(folder: Path) -> None:
    """TAESD's architecture, which is the class's default."""
    import torch
    from diffusers import AutoencoderTiny

    torch.manual_seed(0)
    AutoencoderTiny().save_pretrained(folder)


def _run_diffusers(model: Path, photo: Image.Image) -> tuple[float, np.ndarray]:
    """On the photo as sdtriton pads it, so that the work and the picture are the same."""
    import torch
    from diffusers import StableDiffusionImg2ImgPipeline

    pipeline = StableDiffusionImg2ImgPipeline.from_pretrained(model)
    pipeline(PROMPT, image=photo.resize((64, 64)), num_inference_steps=2)
    width, height = (side + -side % 8 for side in photo.size)
    padded, generator = Image.fromarray(repeat_edges(np.asarray(photo), (width, height))), torch.Generator("cpu")
    start = time.perf_counter()
    picture = pipeline(
        PROMPT,
        image=padded,
        num_inference_steps=_SETTINGS["steps"],
        strength=_SETTINGS["strength"],
        generator=generator.manual_seed(_SETTINGS["seed"]),
    ).images[0]
    return time.perf_counter() - start, np.asarray(picture.crop((0, 0, *photo.size)))
