"""SD 3.5 Medium's true architecture without T5, with random weights, on the CPU in fp32."""

import shutil
import time
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from sdtriton.client import Client
from sdtriton.ops.options import print_progress
from sdtriton.supervisor.triton_server import TritonServer

from ..exporting import measure_export
from ..memory import peak_during
from ..processes import new_process
from ..speed.serving import PROMPT, Figures, export, serving
from ..speed.step import run_alternately

_REQUEST: dict[str, Any] = {"prompt": PROMPT, "width": 512, "height": 512, "seed": 1}
_CACHED_STEPS, _CACHE_INTERVALS = 28, (2, 3)
# At 512 px the three requests would take 40 minutes on two cores.
_CACHED_SIZE = {"width": 256, "height": 256}
_REPOSITORY = "models-sd35"


def measure_memory(folder: Path) -> Figures:
    seconds, peak = measure_export(_model(folder), folder / _REPOSITORY, "--target", "cpu")
    with (
        TritonServer(folder / _REPOSITORY, log=print_progress, max_wait=3600) as server,
        Client(server.url("grpc")) as client,
    ):
        served = peak_during(lambda: client.generate(**_REQUEST, steps=2), [psutil.Process(), *server.processes])
    return {"export, s": seconds, "peak of the export, GB": peak, "peak of a picture at 512 px, GB": served}


def measure_step(folder: Path) -> Figures:
    """One guided step at 512 px. diffusers holds its weights in fp32, which takes it twice the memory."""
    model = _model(folder)
    with serving(export(model, folder / _REPOSITORY)) as client, new_process() as process:

        def served() -> float:
            timings = client.generate(**_REQUEST, steps=1).info["timings"]
            return timings["queue"] + timings["denoise"]

        def in_diffusers() -> float:
            return process.submit(_time_diffusers_step, model).result()

        seconds = run_alternately({"diffusers": in_diffusers, "served": served})
    return {
        "diffusers, s": seconds["diffusers"],
        "served, s": seconds["served"],
        "speed against diffusers": seconds["diffusers"] / seconds["served"],
    }


def measure_caching(folder: Path) -> Figures:
    """The whole request, with its text encoders and its VAE."""
    seconds = {}
    with serving(export(_model(folder), folder / _REPOSITORY)) as client:
        for interval in (1, *_CACHE_INTERVALS):
            start = time.perf_counter()
            # A new prompt, or the later requests would find it cached.
            request: dict[str, Any] = _REQUEST | _CACHED_SIZE | {"prompt": f"{PROMPT} {interval}"}
            assert np.ptp(np.asarray(client.generate(**request, steps=_CACHED_STEPS, cache_interval=interval).image))
            seconds[interval] = time.perf_counter() - start
    ratios = {
        f"times the exact request, cache_interval {each}": seconds[1] / seconds[each] for each in _CACHE_INTERVALS
    }
    return {f"{_CACHED_STEPS} exact steps, s": seconds[1], **ratios}


def _model(folder: Path) -> Path:
    if not (model := folder / "sd35-medium").exists():
        with new_process() as process:
            process.submit(_write_model, model).result()
    return model


def _write_model(model: Path) -> None:
    from ..random_transformers import write_random_model

    unfinished = model.with_suffix(".partial")
    shutil.rmtree(unfinished, ignore_errors=True)
    write_random_model("sd35", "true", unfinished)
    unfinished.rename(model)


@cache
def _diffusers_transformer(model: Path) -> Any:
    import torch

    from sdtriton.export.sources import open_source
    from sdtriton.export.sources.transformer_loading import load_huge_component

    # diffusers' own class. Its loader would hold the weights twice, and the server is running too.
    return load_huge_component(open_source(str(model)), "transformer", torch.float32)


def _time_diffusers_step(model: Path) -> float:
    """The call that StableDiffusion3Pipeline makes without T5: 77 tokens of CLIP's, and 256 of zeros."""
    import torch

    transformer, text = _diffusers_transformer(model), torch.zeros(2, 77 + 256, 4096)
    text[:, :77, :2048].normal_()
    inputs = torch.randn(2, 16, 64, 64), text, torch.randn(2, 2048), torch.tensor([500.0, 500.0])
    with torch.no_grad():
        start = time.perf_counter()
        transformer(*inputs)
        return time.perf_counter() - start
