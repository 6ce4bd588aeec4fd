"""The two ways to draw a picture without a server. Each runs in a process of its own, with its own threads."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from sdtriton.client.fields import Values
from sdtriton.export.quiet import quieten_libraries

Draw = Callable[[Values], np.ndarray]

_draw: Draw


def load_diffusers(model: Path, on_gpu: bool = False) -> Draw:
    import torch
    from diffusers import StableDiffusionPipeline

    pipeline = StableDiffusionPipeline.from_pretrained(model)
    if on_gpu:
        pipeline.to("cuda", torch.float16)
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


def load_graphs(repository: Path) -> Draw:
    """The server's graphs and engine settings, called in a plain loop."""
    import torch

    from sdtriton.runtime.engines import CPU, open_engine
    from sdtriton.runtime.manifest import TOKENIZER_FILE, Manifest
    from sdtriton.runtime.pictures import from_vae_output
    from sdtriton.runtime.prompts import PromptTokenizer
    from sdtriton.runtime.rows import make_job
    from sdtriton.runtime.sampler import Sampler

    torch.set_num_threads(1)
    manifest = Manifest.read(repository, "sd")
    tokenizer = PromptTokenizer(repository / "sd_prepare" / TOKENIZER_FILE, manifest.architecture)
    text_encoder, unet, vae_decoder = (
        open_engine(CPU, graph, repository / f"sd_{graph}") for graph in ("text_encoder", "unet", "vae_decoder")
    )

    def draw(request: Values) -> np.ndarray:
        job = make_job(request, manifest, tokenizer)
        job.arrays["text"] = text_encoder.run({"token_ids": job.arrays["token_ids"][:, 0]})
        sampler = Sampler(job, manifest)
        while sampler.steps_left:
            sampler.advance(unet.run(sampler.unet_inputs()))
        return from_vae_output(vae_decoder.run({"latents": sampler.vae_input()}), job.plan.size)

    return draw


def new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), quieten_libraries)


def load_in(process: ProcessPoolExecutor, load: Callable[[Path], Draw], folder: Path) -> Draw:
    process.submit(_load_here, load, folder).result()
    return lambda request: process.submit(_draw_here, request).result()


def _load_here(load: Callable[[Path], Draw], folder: Path) -> None:
    global _draw
    _draw = load(folder)


def _draw_here(request: Values) -> np.ndarray:
    return _draw(request)
