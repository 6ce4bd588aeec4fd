"""Eight callers with a LoRA each on the demo model, served, and in diffusers switching adapters in one process."""

import itertools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import safetensors.numpy

from sdtriton.export.demo import MODEL_FOLDER
from sdtriton.hardware.cpus import cpu_cores
from sdtriton.ops.options import print_progress
from sdtriton.pipeline.loras.files import Factors, LoraFolder

from ..processes import new_process
from ..speed.serving import Figures, export, serving
from .random_loras import USUAL_INPUTS, random_factors

_PROMPT = "a red circle on a blue background"
_CALLERS, _ROUNDS, _SECONDS = 8, 5, 10


def measure_throughput(folder: Path) -> Figures:
    """diffusers is tried with one thread and with all, and the faster counts in each round."""
    repository, files = export(MODEL_FOLDER, folder / "lora-demo", "sd", "--lora-rank", "8"), folder / "demo-loras"
    files.mkdir(exist_ok=True)
    for caller in range(_CALLERS):
        factors = random_factors(repository, "sd", USUAL_INPUTS, seed=caller)
        LoraFolder(repository, "sd").write(f"lora{caller}", factors, "random")
        _save_for_diffusers(factors, files / f"lora{caller}.safetensors")
    ours, theirs = [], []
    with serving(repository) as client, new_process() as peer, ThreadPoolExecutor(_CALLERS) as callers:

        def call_for_a_while(caller: int) -> float:
            return _images_per_minute(lambda seed: client.generate(_PROMPT, loras=f"lora{caller}", seed=seed))

        served = np.asarray(client.generate(_PROMPT, loras="lora1", seed=1).image, int)
        difference = np.abs(served - peer.submit(_draw_with_diffusers, files, 1).result()).max()
        for number in range(_ROUNDS):
            ours.append(sum(callers.map(call_for_a_while, range(_CALLERS))))
            theirs.append(max(peer.submit(_time_diffusers, files, threads).result() for threads in {1, cpu_cores()}))
            print_progress(f"Round {number + 1}: {ours[-1]:.0f} images per minute, and diffusers {theirs[-1]:.0f}")
    ratios = [one / other for one, other in zip(ours, theirs, strict=True)]
    return {
        "difference from diffusers, of 255": float(difference),
        "served, images per minute": median(ours),
        "diffusers, images per minute": median(theirs),
        "times diffusers' throughput": median(ratios),
        "the lowest round": min(ratios),
        "the highest round": max(ratios),
    }


def _images_per_minute(draw: Callable[[int], object]) -> float:
    start = time.monotonic()
    for count in itertools.count(1):
        draw(count)
        if time.monotonic() > start + _SECONDS:
            break
    return 60 * count / (time.monotonic() - start)


def _save_for_diffusers(factors: dict[str, Factors], path: Path) -> None:
    """Saves them with kohya's names."""
    tensors: dict[str, np.ndarray] = {}
    for layer, (down, up, _) in factors.items():
        name = layer.replace("text_encoder", "te_text_model").replace(".", "_")
        if name.endswith(("proj_in", "proj_out")):
            down, up = down[..., None, None], up[..., None, None]
        tensors |= {f"lora_{name}.lora_down.weight": down, f"lora_{name}.lora_up.weight": up}
    safetensors.numpy.save_file(tensors, path)


@cache
def _load_diffusers(files: Path) -> Any:
    from diffusers import StableDiffusionPipeline

    pipeline = StableDiffusionPipeline.from_pretrained(MODEL_FOLDER)
    pipeline.set_progress_bar_config(disable=True)
    for caller in range(_CALLERS):
        pipeline.load_lora_weights(files / f"lora{caller}.safetensors", adapter_name=f"lora{caller}")
    return pipeline


def _draw_with_diffusers(files: Path, seed: int) -> np.ndarray:
    import torch

    pipeline = _load_diffusers(files)
    pipeline.set_adapters(f"lora{seed % _CALLERS}")
    generator = torch.Generator().manual_seed(seed)
    return np.asarray(pipeline(_PROMPT, num_inference_steps=30, generator=generator).images[0])


def _time_diffusers(files: Path, threads: int) -> float:
    import torch

    torch.set_num_threads(threads)
    return _images_per_minute(lambda seed: _draw_with_diffusers(files, seed))
