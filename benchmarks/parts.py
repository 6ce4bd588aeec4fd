"""The command of a benchmark that has several parts, any of which can be run alone."""

import platform
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import click

from sdtriton.hardware.cgroups import usable_cores

from .results import Results, line

# It is given a folder to work in, and returns its figures by name.
Part = Callable[[Path], dict[str, float]]


def command_for(
    all_parts: Mapping[str, Part], goals: Mapping[str, tuple[float, float]], results_file: str, description: str | None
) -> click.Command:
    """`goals` has the least and the most that a figure may be, by the start of its name."""

    @click.command(help=description)
    @click.argument("parts", nargs=-1, type=click.Choice(list(all_parts)))
    @click.option("--folder", type=click.Path(path_type=Path), default="build/bench", show_default=True)
    @click.option("--fresh", is_flag=True, help="Measure everything again, and keep nothing from the last run.")
    def main(parts: tuple[str, ...], folder: Path, fresh: bool) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        machine = f"{usable_cores()} cores, {platform.machine()}"
        results, lines = Results(folder / results_file, {"machine": machine}, fresh), ["", machine]
        for part in parts or all_parts:
            lines += ["", part]
            for name, figure in results.measure(part, partial(all_parts[part], folder)).items():
                goal = next((goal for start, goal in goals.items() if name.startswith(start)), (0, 0))
                lines.append(line(f"  {name}", figure, *goal))
        click.echo("\n".join(lines))

    return main
