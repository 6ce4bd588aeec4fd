"""Measures what LoRAs per request cost in time and memory, and prints each figure beside its goal."""

import platform
import signal
from functools import partial
from pathlib import Path

import click

from sdtriton.hardware.cgroups import usable_cores

from ..results import Results, line
from .memory import measure_memory
from .step import measure_step
from .throughput import measure_throughput

_PARTS = {"step": measure_step, "memory": measure_memory, "throughput": measure_throughput}
# By a figure's name: the least and the most that it may be.
_GOALS = {
    "no LoRA, times the plain step": (0, 1.02),
    "a LoRA, times the plain step": (0, 1.1),
    "growth, as a share of the cache": (0, 1),
    "times diffusers' throughput": (3, 0),
}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(_PARTS)))
@click.option("--folder", type=click.Path(path_type=Path), default="build/bench", show_default=True)
@click.option("--fresh", is_flag=True, help="Measure everything again, and keep nothing from the last run.")
def main(parts: tuple[str, ...], folder: Path, fresh: bool) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    machine = f"{usable_cores()} cores, {platform.machine()}"
    results, lines = Results(folder / "loras.json", {"machine": machine}, fresh), ["", machine]
    for part in parts or _PARTS:
        lines += ["", part]
        for name, figure in results.measure(part, partial(_PARTS[part], folder)).items():
            lines.append(line(f"  {name}", figure, *_GOALS.get(name, (0, 0))))
    click.echo("\n".join(lines))


if __name__ == "__main__":
    # So that the servers are stopped too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    main()
