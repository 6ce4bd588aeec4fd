"""Serves SD 1.5's architecture beside diffusers and optimum-intel, and prints each figure beside its goal."""

import platform
import signal
from collections.abc import Callable
from functools import partial
from pathlib import Path

import click

from sdtriton.hardware.cgroups import usable_cores

from ..results import Results, line
from .precisions import measure_precisions
from .quality import measure_quality
from .request import measure_request
from .serving import measure_export_and_memory
from .step import measure_overhead, measure_step

_PARTS: dict[str, Callable[[Path], dict[str, float]]] = {
    "memory": measure_export_and_memory,
    **{peer: partial(measure_step, peer=peer) for peer in ("eager", "torch.compile", "optimum-intel")},
    "overhead": measure_overhead,
    "request": measure_request,
    "precisions": measure_precisions,
    "quality": measure_quality,
}
# By the start of a figure's name: the least and the most that it may be.
_GOALS = {
    "export peak": (0, 12),
    "server peak, one picture": (0, 6.5),
    "speed against eager": (1.3, 0),
    "speed against optimum-intel": (1.1, 0),
    "speed against": (1, 0),
    "serving, ms a step": (0, 1),
    "difference from diffusers": (0, 2),
    "both optimisations, times": (3, 0),
    "both and a tiny autoencoder, times": (4, 0),
}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(_PARTS)))
@click.option("--folder", type=click.Path(path_type=Path), default="build/bench", show_default=True)
@click.option("--fresh", is_flag=True, help="Measure everything again, and keep nothing from the last run.")
def main(parts: tuple[str, ...], folder: Path, fresh: bool) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    machine = f"{usable_cores()} cores, {platform.machine()}"
    results, lines = Results(folder / "results.json", {"machine": machine}, fresh), ["", machine]
    for part in parts or _PARTS:
        lines += ["", part]
        for name, figure in results.measure(part, partial(_PARTS[part], folder)).items():
            goal = next((goal for start, goal in _GOALS.items() if name.startswith(start)), (0, 0))
            lines.append(line(f"  {name}", figure, *goal))
    click.echo("\n".join(lines))


if __name__ == "__main__":
    # So that the servers are stopped too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    main()
