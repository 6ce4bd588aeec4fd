"""Exporting and serving a model, and the memory that those take."""

import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psutil
from PIL import Image

from sdtriton.client import Client
from sdtriton.ops.options import print_progress
from sdtriton.supervisor.triton_server import TritonServer

from .. import sd15
from ..exporting import export_command, measure_export
from ..memory import peak_during

Figures = dict[str, float]

PROMPT = "a lighthouse at dawn"


def export(model: Path, repository: Path, name: str = "sd", *flags: str) -> Path:
    subprocess.run(export_command(model, repository, "--target", "cpu", "--name", name, *flags), check=True)
    return repository


@contextmanager
def serving(repository: Path, name: str = "sd") -> Iterator[Client]:
    with (
        TritonServer(repository, log=print_progress, max_wait=3600, only=name) as server,
        Client(server.url("grpc"), name) as client,
    ):
        yield client


def measure_export_and_memory(folder: Path) -> Figures:
    def draw(seed: int = 0) -> None:
        client.generate(PROMPT, width=512, height=512, steps=2, scheduler="euler", seed=seed)

    def draw_four() -> None:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(draw, range(4)))

    def redraw_photo() -> None:
        photo = Image.radial_gradient("L").resize((565, 848))
        client.generate(PROMPT, init_image=photo, steps=2, strength=0.5, scheduler="euler")

    seconds, peak = measure_export(sd15.ensure(folder), folder / "models", "--target", "cpu")
    figures, start = {"export, s": seconds, "export peak, GB": peak}, time.monotonic()
    with (
        TritonServer(folder / "models", log=print_progress, max_wait=3600) as server,
        Client(server.url("grpc")) as client,
    ):
        figures["server start, s"] = time.monotonic() - start
        works = {"one picture at 512 px": draw, "four at once": draw_four, "565x848 image-to-image": redraw_photo}
        for name, work in works.items():
            figures[f"server peak, {name}, GB"] = peak_during(work, [psutil.Process(), *server.processes])
    return figures
