"""Measures the gateway's overhead, its store, and what a second replica adds. Each figure is beside its goal."""

import signal
from pathlib import Path

import click

from ..speed.serving import export
from .keys import measure_keys
from .overhead import measure_overhead
from .replicas import measure_replicas
from .store import measure_store

_PARTS = {"overhead": measure_overhead, "keys": measure_keys, "store": measure_store, "replicas": measure_replicas}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(_PARTS)))
@click.option("--folder", type=click.Path(path_type=Path), default="build/bench-gateway", show_default=True)
def main(parts: tuple[str, ...], folder: Path) -> None:
    sizes = {**dict.fromkeys(_PARTS, "848x848"), "replicas": "216x216"}
    lines: list[str] = []
    for part in parts or _PARTS:
        lines += _PARTS[part](export(Path("demo"), folder, "sd", "--max-size", sizes[part]))
    click.echo("\n".join(lines))


if __name__ == "__main__":
    # SIGTERM is handled as Ctrl-C is, so that the servers are stopped too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    main()
