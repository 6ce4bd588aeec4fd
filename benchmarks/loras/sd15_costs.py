"""On SD 1.5's architecture at rank 32: the time that LoRAs add to a step, and the memory that 200 of them take."""

import shutil
from pathlib import Path
from statistics import median

from sdtriton.client import Client
from sdtriton.model_repository.manifest_file import read_manifest
from sdtriton.ops.options import print_progress
from sdtriton.pipeline.loras.files import LoraFolder
from sdtriton.supervisor.triton_server import TritonServer

from .. import sd15
from ..speed.serving import PROMPT, Figures, export
from .random_loras import LOCON_INPUTS, USUAL_INPUTS, random_factors

_ROUNDS, _STEPS = 7, 3
_LORA_COUNT = 200


def measure_step(folder: Path) -> Figures:
    """One server has both pipelines. Each round times every case, and each is compared with that round's plain step."""
    repository = export(sd15.ensure(folder), _export_with_loras(folder), "plain")
    loras = LoraFolder(repository, "sd")
    loras.write("lora", random_factors(repository, "sd", USUAL_INPUTS), "random")
    loras.write("locon", random_factors(repository, "sd", LOCON_INPUTS), "random")
    cases = {"plain": ("plain", None), "no LoRA": ("sd", None), "a LoRA": ("sd", "lora"), "a LoCon": ("sd", "locon")}
    times: dict[str, list[float]] = {case: [] for case in cases}
    with TritonServer(repository, log=print_progress, max_wait=3600) as server:
        for number in range(_ROUNDS):
            for case, (name, lora) in cases.items():
                with Client(server.url("grpc"), name) as client:
                    result = client.generate(PROMPT, loras=lora, width=512, height=512, steps=_STEPS, scheduler="euler")
                times[case].append(result.info["timings"]["denoise"] / _STEPS)
                print_progress(f"Round {number + 1}, {case}: {times[case][-1]:.2f} s")
    plain = times.pop("plain")
    figures = {"the plain step, s": median(plain)}
    for case, seconds in times.items():
        ratios = [ours / theirs for ours, theirs in zip(seconds, plain, strict=True)]
        figures[f"{case}, times the plain step"] = median(ratios)
        figures |= {f"{case}, the lowest round": min(ratios), f"{case}, the highest round": max(ratios)}
    return figures


def measure_memory(folder: Path) -> Figures:
    """Adds the LoRAs to a running server, and draws a small image with each."""
    repository = _export_with_loras(folder)
    loras, factors = LoraFolder(repository, "sd"), random_factors(repository, "sd", USUAL_INPUTS)
    manifest = read_manifest(repository, "sd")
    assert manifest.architecture.loras
    cache_bytes = manifest.architecture.loras.host_cache_bytes(manifest.limits.max_batch)
    with (
        TritonServer(repository, log=print_progress, max_wait=3600, only="sd") as server,
        Client(server.url("grpc")) as client,
    ):

        def add_and_use(number: int) -> int:
            """Returns the server's memory afterwards."""
            own = {layer: each._replace(scale=1 + number / 1000) for layer, each in factors.items()}
            loras.write(f"lora-{number}", own, "random")
            client.generate(PROMPT, loras=f"lora-{number}", width=64, height=64, steps=1, scheduler="euler")
            return sum(process.memory_full_info().pss for process in server.processes)

        # With one first, so that the graphs have taken their own working memory.
        processes, first = len(server.processes), add_and_use(0)
        memory = [add_and_use(number) for number in range(1, _LORA_COUNT)]
        new_processes = len(server.processes) - processes
    stored_bytes = sum(file.stat().st_size for file in loras.path.glob("lora-*"))
    shutil.rmtree(loras.path)
    return {
        "the LoRAs on disk, GB": stored_bytes / 1e9,
        "new processes": new_processes,
        "the cache's size, GB": cache_bytes / 1e9,
        "growth at the peak, GB": (max(memory) - first) / 1e9,
        "growth at the end, GB": (memory[-1] - first) / 1e9,
        "growth, as a share of the cache": (max(memory) - first) / cache_bytes,
    }


def _export_with_loras(folder: Path) -> Path:
    return export(sd15.ensure(folder), folder / "lora-models", "sd", "--lora-rank", "32")
