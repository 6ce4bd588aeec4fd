"""The memory that 200 LoRAs of rank 32 take in a server, on SD 1.5's architecture."""

import shutil
import time
from pathlib import Path

import psutil

from sdtriton.client import Client
from sdtriton.model_repository.manifest_file import read_manifest
from sdtriton.ops.options import print_progress
from sdtriton.pipeline.loras.files import LoraFolder
from sdtriton.supervisor.triton_server import TritonServer

from ..speed.serving import PROMPT, Figures
from .random_loras import USUAL_INPUTS, export_with_loras, random_factors

_LORA_COUNT = 200
_SECONDS_UNTIL_IDLE = 0.8


def measure_memory(folder: Path) -> Figures:
    """Adds the LoRAs to a running server, and draws a small image with each."""
    repository = export_with_loras(folder)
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
            # Until then the graphs' working memory, which comes and goes, would blur the figure.
            time.sleep(_SECONDS_UNTIL_IDLE)
            return sum(map(_anonymous_bytes, server.processes))

        # With one first, so that every graph has run.
        processes, first = len(server.processes), add_and_use(0)
        memory = [add_and_use(number) for number in range(1, _LORA_COUNT)]
        print_progress("Growth, MB: " + " ".join(f"{(each - first) / 1e6:.0f}" for each in memory[::10]))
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


def _anonymous_bytes(process: psutil.Process) -> int:
    """Leaves out the memory-mapped weights, which the kernel reclaims as it pleases, and which would hide growth."""
    memory = process.memory_info()
    return memory.rss - memory.shared
