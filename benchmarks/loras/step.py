"""The time that LoRAs of rank 32 add to a step of SD 1.5's architecture: one UNet call, with CFG, at 512 px."""

import time
from collections.abc import Callable
from pathlib import Path
from statistics import median, quantiles

from sdtriton.model_repository.manifest_file import read_manifest
from sdtriton.ops.options import print_progress
from sdtriton.pipeline.engines.device import Device
from sdtriton.pipeline.engines.opening import open_engines
from sdtriton.pipeline.loras.files import LoraFolder
from sdtriton.pipeline.loras.inputs import PipelineLoras
from sdtriton.pipeline.spec.graph_inputs import sample_inputs
from sdtriton.pipeline.spec.profiles import Shape

from .. import sd15
from ..processes import new_process
from ..speed.serving import Figures, export
from .random_loras import LOCON_INPUTS, USUAL_INPUTS, random_factors

_ROUNDS = 21
_SHAPE = Shape(2, 64, 64, 1)


def measure_step(folder: Path) -> Figures:
    """Each round times every case, and each is compared with that round's plain step."""
    repository = export(sd15.ensure(folder), folder / "lora-models", "sd", "--lora-rank", "32")
    export(sd15.ensure(folder), repository, "plain")
    with new_process() as process:
        times = process.submit(_time_steps, repository).result()
    plain = times.pop("plain")
    figures = {"the plain step, s": median(plain)}
    for case, seconds in times.items():
        lower, middle, upper = quantiles(ours / theirs for ours, theirs in zip(seconds, plain, strict=True))
        figures[f"{case}, times the plain step"] = middle
        figures |= {f"{case}, lower quartile": lower, f"{case}, upper quartile": upper}
    return figures


def _time_steps(repository: Path) -> dict[str, list[float]]:
    by_engine = [_plain_step(repository), _lora_steps(repository)]
    times: dict[str, list[float]] = {case: [] for steps in by_engine for case in steps}
    for number in range(_ROUNDS):
        for steps in by_engine:
            # An idle engine has given its working memory back, and only a request's first step pays for that.
            next(iter(steps.values()))()
            for case, step in steps.items():
                start = time.perf_counter()
                step()
                times[case].append(time.perf_counter() - start)
        print_progress(f"Round {number + 1}: " + ", ".join(f"{case} {each[-1]:.2f} s" for case, each in times.items()))
    return times


def _plain_step(repository: Path) -> dict[str, Callable[[], object]]:
    manifest, device = read_manifest(repository, "plain"), Device()
    engine = open_engines(manifest, repository, device, graphs=["unet"])["unet"]
    inputs = {name: device.upload(each) for name, each in sample_inputs("unet", _SHAPE, manifest.architecture).items()}
    return {"plain": lambda: engine.run(inputs)}


def _lora_steps(repository: Path) -> dict[str, Callable[[], object]]:
    """Each includes filling the graph's inputs with the factors, as the worker does for every call."""
    manifest, device, folder = read_manifest(repository, "sd"), Device(), LoraFolder(repository, "sd")
    folder.write("lora", random_factors(repository, "sd", USUAL_INPUTS), "random")
    folder.write("locon", random_factors(repository, "sd", LOCON_INPUTS), "random")
    loras, architecture = PipelineLoras(manifest, folder, device), manifest.architecture
    engine = loras.wrap(open_engines(manifest, repository, device, graphs=["unet"]))["unet"]
    inputs = {
        name: device.upload(array)
        for name, array in sample_inputs("unet", _SHAPE, architecture).items()
        if name not in architecture.lora_inputs("unet")
    }

    def step_with(selection: str) -> Callable[[], object]:
        stack = loras.open(selection).denoiser
        return lambda: engine.run(inputs | stack.as_input(_SHAPE.batch_size))

    return {"no LoRA": step_with(""), "a LoRA": step_with("lora"), "a LoCon": step_with("locon")}
