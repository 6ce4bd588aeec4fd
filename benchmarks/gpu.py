"""Exports SD 1.5's architecture for this machine's GPU, serves it, and races it against diffusers in fp16."""

import subprocess
import sys
import time
from pathlib import Path

import click
import numpy as np

from sdtriton.client import Client
from sdtriton.ops.options import tell
from sdtriton.ops.server.triton_server import TritonServer

from . import sd15
from .contenders import load_diffusers, load_in, new_process
from .exporting import export_command
from .race import race

# The native size, and a photo's, which falls in another profile.
_SIZES = ((512, 512), (568, 848))


@click.command(help=__doc__)
@click.option("--folder", type=click.Path(path_type=Path), default="build/bench", show_default=True)
@click.option("--rounds", type=click.IntRange(1), default=5, show_default=True)
def main(folder: Path, rounds: int) -> None:
    model, repository = sd15.ensure(folder), folder / "gpu-models"
    start = time.monotonic()
    if subprocess.run(export_command(model, repository, "--target", "cuda")).returncode:
        sys.exit(1)
    lines = [f"export: {time.monotonic() - start:.0f} s"]
    with TritonServer(repository, log=tell) as server, Client(server.url("grpc")) as client, new_process() as process:
        contenders = {
            "served": lambda request: np.asarray(client.generate(**request).image),
            "diffusers": load_in(process, load_diffusers, model),
        }
        for width, height in _SIZES:
            request = {"prompt": "a lighthouse at dawn", "width": width, "height": height, "steps": 30, "seed": 1}
            seconds = race(contenders, request, rounds)
            lines.append(
                f"{width}x{height}, 30 steps: served {seconds['served']:.2f} s, "
                f"diffusers {seconds['diffusers']:.2f} s, {seconds['diffusers'] / seconds['served']:.2f} times as fast"
            )
    click.echo("\n".join([f"\n{server.first_pipelines[0].placement.description}, the best of {rounds} rounds", *lines]))


if __name__ == "__main__":
    main()
