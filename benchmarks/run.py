"""Exports SD 1.5's architecture, serves it, and prints each figure beside its goal."""

import json
import platform
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
import numpy as np
import psutil
from PIL import Image

from sdtriton.client import Client
from sdtriton.ops.options import tell
from sdtriton.ops.server.triton_server import TritonServer
from sdtriton.runtime.cgroups import usable_cores

from . import sd15
from .contenders import Draw, load_diffusers, load_graphs, load_in, new_process
from .exporting import measure_export
from .memory import peak_during
from .race import race

Figures = dict[str, float]

_PROMPT = "a lighthouse at dawn"
_TIMED_REQUEST = {"prompt": _PROMPT, "width": 256, "height": 256, "steps": 10, "seed": 1}
# For each figure that has a goal: the least and the most that it may be.
_GOALS = {
    "speed against diffusers": (1.2, None),
    "serving overhead, %": (None, 3),
    "difference from diffusers, of 255": (None, 2),
    "export peak, GB": (None, 12),
    "server peak, one picture at 512 px, GB": (None, 9),
    "server peak, four at once, GB": (None, 9),
}


@click.command(help=__doc__)
@click.option("--folder", type=click.Path(path_type=Path), default="build/bench", show_default=True)
@click.option("--rounds", type=click.IntRange(1), default=5, show_default=True)
@click.option("--keep-export", is_flag=True, help="Serve the last run's export, and don't measure a new one.")
def main(folder: Path, rounds: int, keep_export: bool) -> None:
    model, repository = sd15.ensure(folder), folder / "models"
    figures = {} if keep_export else _export(model, repository)
    start = time.monotonic()
    with TritonServer(repository, log=tell, max_wait=3600) as server, Client(server.url("grpc")) as client:
        figures["server start, s"] = time.monotonic() - start
        # Before the contenders start: a page that they shared would count only in part.
        figures |= _measure_memory(client, [psutil.Process(), *server.processes])
        figures |= _race(client, model, repository, rounds)
    (folder / "figures.json").write_text(json.dumps(figures, indent=2))
    click.echo(f"\n{usable_cores()} cores, {platform.machine()}, the best of {rounds} rounds")
    for name, figure in figures.items():
        click.echo(f"{name:<44}{figure:>8.2f}  {_verdict(name, figure)}")


def _export(model: Path, repository: Path) -> Figures:
    seconds, peak = measure_export(model, repository, "--target", "cpu")
    return {"export, s": seconds, "export peak, GB": peak}


def _measure_memory(client: Client, processes: list[psutil.Process]) -> Figures:
    def draw(seed: int = 0) -> None:
        client.generate(_PROMPT, width=512, height=512, steps=1, seed=seed)

    def draw_four() -> None:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(draw, range(4)))

    def redraw_photo() -> None:
        photo = Image.radial_gradient("L").resize((565, 848))
        size = client.generate(_PROMPT, init_image=photo, steps=2, strength=0.5, scheduler="euler").image.size
        if size != photo.size:
            raise click.ClickException(f"A photo of {photo.size} came back as {size}")

    figures = {}
    for name, work in (
        ("one picture at 512 px", draw),
        ("four at once", draw_four),
        ("565x848 image-to-image", redraw_photo),
    ):
        tell(f"Measuring memory: {name}")
        figures[f"server peak, {name}, GB"] = peak_during(work, processes)
    return figures


def _race(client: Client, model: Path, repository: Path, rounds: int) -> Figures:
    with new_process() as graphs_process, new_process() as diffusers_process:
        contenders: dict[str, Draw] = {
            "served": lambda request: np.asarray(client.generate(**request).image),
            "graphs called directly": load_in(graphs_process, load_graphs, repository),
            "diffusers": load_in(diffusers_process, load_diffusers, model),
        }
        seconds, pictures = race(contenders, _TIMED_REQUEST, rounds)
    return {
        **{f"256 px, 10 steps, {name}, s": value for name, value in seconds.items()},
        "speed against diffusers": seconds["diffusers"] / seconds["served"],
        "serving overhead, %": 100 * (seconds["served"] / seconds["graphs called directly"] - 1),
        "difference from diffusers, of 255": float(
            np.abs(pictures["served"].astype(int) - pictures["diffusers"]).max()
        ),
    }


def _verdict(name: str, figure: float) -> str:
    least, most = _GOALS.get(name, (None, None))
    if least is not None:
        return f"goal: at least {least}, {'met' if figure >= least else 'MISSED'}"
    if most is not None:
        return f"goal: at most {most}, {'met' if figure <= most else 'MISSED'}"
    return ""


if __name__ == "__main__":
    main()
