"""Exports SD 1.5's architecture in fp16, and builds its engines with TensorRT-RTX, which needs no GPU and runs none."""

import resource
import tempfile
import time
from pathlib import Path

import click

from sdtriton.export.gpu.builder import build_plan
from sdtriton.export.gpu.engines import input_ranges
from sdtriton.ops.options import tell
from sdtriton.pipeline.spec.manifest import GRAPH_FILE, Manifest

from . import sd15
from .contenders import new_process
from .exporting import measure_export


@click.command(help=__doc__)
@click.option("--folder", type=click.Path(path_type=Path), default="build/bench", show_default=True)
def main(folder: Path) -> None:
    model, repository = sd15.ensure(folder), folder / "rtx-models"
    seconds, peak = measure_export(model, repository, "--target", "cuda", "--defer-build")
    click.echo(f"ONNX files: {seconds:.0f} s, peak {peak:.1f} GB")
    for graph in Manifest.read(repository, "sd").graphs:
        with new_process() as process:
            click.echo(process.submit(_build, repository, graph).result())


def _build(repository: Path, graph: str) -> str:
    import tensorrt_rtx_bindings

    profiles = input_ranges(graph, Manifest.read(repository, "sd"))
    start = time.monotonic()
    with tempfile.TemporaryDirectory(dir=repository.parent) as scratch:
        plan, cache = Path(scratch, "plan"), Path(scratch, "cache")
        build_plan(tensorrt_rtx_bindings, repository / f"sd_{graph}" / GRAPH_FILE, profiles, plan, cache, tell)
        size = plan.stat().st_size / 1e9
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return f"{graph}: {time.monotonic() - start:.0f} s, peak {peak:.1f} GB, plan {size:.2f} GB"


if __name__ == "__main__":
    main()
