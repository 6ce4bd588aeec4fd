"""diffusers on a GPU, and processes of their own for work that needs its own threads or gives its memory back."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from sdtriton.client.fields import Values
from sdtriton.export.quiet import silence_libraries

Draw = Callable[[Values], np.ndarray]

_draw: Draw


def load_diffusers(model: Path) -> Draw:
    import torch
    from diffusers import StableDiffusionPipeline

    pipeline = StableDiffusionPipeline.from_pretrained(model).to("cuda", torch.float16)
    pipeline.set_progress_bar_config(disable=True)

    def draw(request: Values) -> np.ndarray:
        picture = pipeline(
            request["prompt"],
            width=request["width"],
            height=request["height"],
            num_inference_steps=request["steps"],
            generator=torch.Generator("cpu").manual_seed(request["seed"]),
        )
        return np.asarray(picture.images[0])

    return draw


def new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), silence_libraries)


def load_in(process: ProcessPoolExecutor, load: Callable[[Path], Draw], folder: Path) -> Draw:
    process.submit(_load_here, load, folder).result()
    return lambda request: process.submit(_draw_here, request).result()


def _load_here(load: Callable[[Path], Draw], folder: Path) -> None:
    global _draw
    _draw = load(folder)


def _draw_here(request: Values) -> np.ndarray:
    return _draw(request)
