"""The time that LoRAs of rank 32 add to a step of SD 1.5's architecture: one UNet call, with CFG, at 512 px.

A shared machine's speed can vary by a fifth from one step to the next, which would hide a difference of 2%. So the two
pipelines' steps run during the same seconds, in two processes that get the whole CPU in short, equal turns.
"""

import itertools
import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from sdtriton.model_repository.manifest_file import read_manifest
from sdtriton.ops.options import print_progress
from sdtriton.pipeline.engines import Engine
from sdtriton.pipeline.engines.device import Device
from sdtriton.pipeline.engines.opening import open_engines
from sdtriton.pipeline.loras.files import LoraFolder
from sdtriton.pipeline.loras.inputs import PipelineLoras
from sdtriton.pipeline.spec.graph_inputs import sample_inputs
from sdtriton.pipeline.spec.profiles import Shape

from .. import sd15
from ..processes import new_process
from ..speed.serving import Figures, export
from .random_loras import LOCON_INPUTS, USUAL_INPUTS, export_with_loras, random_factors

# Each case's value of the input `loras`.
_CASES = {"no LoRA": "", "a LoRA": "lora", "a LoCon": "locon"}
_ROUNDS, _STEPS, _TURN_SECONDS = 3, 3, 0.05
_SHAPE = Shape(2, 64, 64, 1)


def measure_step(folder: Path) -> Figures:
    repository = export_with_loras(folder)
    export(sd15.ensure(folder), repository, "plain")
    for name, inputs in (("lora", USUAL_INPUTS), ("locon", LOCON_INPUTS)):
        LoraFolder(repository, "sd").write(name, random_factors(repository, "sd", inputs), "random")
    rounds, figures = [_time_a_round(repository) for _ in range(_ROUNDS)], {}
    for case in _CASES:
        ratios = [each[case] for each in rounds]
        figures[f"{case}, times the plain step"] = median(ratios)
        figures |= {f"{case}, the lowest round": min(ratios), f"{case}, the highest round": max(ratios)}
    return figures


def _time_a_round(repository: Path) -> Figures:
    """Returns each case's time as a multiple of the plain pipeline's."""
    ratios = {}
    with new_process() as plain, new_process() as with_loras:
        processes = []
        for executor, name in ((plain, "plain"), (with_loras, "sd")):
            executor.submit(_load, repository, name).result()
            processes.append(psutil.Process(executor.submit(os.getpid).result()))
        for case, selection in _CASES.items():
            theirs = plain.submit(_time_steps, repository, "plain", "")
            ours = with_loras.submit(_time_steps, repository, "sd", selection)
            _run_in_turns(processes, [theirs, ours])
            ratios[case] = ours.result() / theirs.result()
            print_progress(f"With {case}: {ratios[case]:.3f} times the plain step")
    return ratios


def _run_in_turns(processes: Sequence[psutil.Process], work: Sequence[Future[Any]]) -> None:
    """Pauses each of two processes for half the time, until both have finished."""
    turns = itertools.cycle(processes)
    while not all(each.done() for each in work):
        with _paused(next(turns)):
            time.sleep(_TURN_SECONDS)


@contextmanager
def _paused(process: psutil.Process) -> Iterator[None]:
    process.suspend()
    try:
        yield
    finally:
        process.resume()


def _load(repository: Path, name: str) -> None:
    _unet(repository, name)


@cache
def _unet(repository: Path, name: str) -> Engine:
    return open_engines(read_manifest(repository, name), repository, Device(), graphs=["unet"])["unet"]


def _time_steps(repository: Path, name: str, selection: str) -> float:
    """The time includes filling the graph's inputs with the factors, as the worker does for every call."""
    manifest, device, engine = read_manifest(repository, name), Device(), _unet(repository, name)
    inputs = {
        input_name: device.upload(array)
        for input_name, array in sample_inputs("unet", _SHAPE, manifest.architecture).items()
        if input_name not in manifest.architecture.lora_inputs("unet")
    }
    if manifest.architecture.loras:
        loras = PipelineLoras(manifest, LoraFolder(repository, name), device)
        engine, stack = loras.wrap({"unet": engine})["unet"], loras.open(selection).denoiser
        inputs |= stack.as_input(_SHAPE.batch_size)
    # The first step also allocates the working memory.
    engine.run(inputs)
    start = time.perf_counter()
    for _ in range(_STEPS):
        engine.run(inputs)
    return time.perf_counter() - start
