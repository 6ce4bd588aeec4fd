"""Checks the memory plan against TensorRT-RTX's own log, for the true architectures with random weights.

It needs no GPU. SDXL takes about half an hour, 16 GB of memory and 30 GB of disk.
"""

import re
import resource
import shutil
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import click

from sdtriton.model_repository.manifest_file import read_manifest
from sdtriton.ops.options import print_progress
from sdtriton.pipeline.spec.manifest import GRAPH_FILE, Manifest, model_name

from .exporting import measure_export
from .processes import new_process
from .results import Results, line

# Each model's folder of configs, and the GB that it must fit in.
_CARDS = {"sd15": 6, "sd21": 12, "sdxl-base": 16}
_LARGEST_OVERESTIMATE = 1.2


@click.command(help=__doc__)
@click.option("--folder", type=click.Path(path_type=Path), default="build/bench", show_default=True)
@click.option(
    "--data",
    type=click.Path(exists=True, path_type=Path),
    envvar="SDTRITON_TEST_DATA",
    show_envvar=True,
    required=True,
    help="The folder that holds architectures/.",
)
@click.option("--only", type=click.Choice(list(_CARDS)), multiple=True)
@click.option("--fresh", is_flag=True, help="Measure again what the last run measured.")
def main(folder: Path, data: Path, only: tuple[str, ...], fresh: bool) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    results = Results(folder / "rtx.json", _CARDS, fresh)
    for model in only or _CARDS:
        repository = folder / f"rtx-{model}"
        seconds, peak = results.measure(f"{model} export", partial(_export, model, data, repository))
        click.echo(f"{model} for {_CARDS[model]} GB. The ONNX files: {seconds:.0f} s, peak {peak:.1f} GB")
        builds = {}
        manifest = read_manifest(repository, "sd")
        for graph in manifest.compiled_graphs:
            build = builds[graph] = results.measure(
                f"{model} {graph}", partial(_in_new_process, build_graph, repository, graph, manifest)
            )
            click.echo(
                f"  {graph}: {build['seconds']:.0f} s, peak {build['peak']:.1f} GB; "
                f"weights {build['weights']:.2f} GB, scratch {build['scratch']:.2f} GB"
            )
        logged = sum(each["weights"] for each in builds.values()) + max(each["scratch"] for each in builds.values())
        planned, in_all = _in_new_process(_planned, repository)
        click.echo(
            f"  Weights and scratch: {logged:.2f} GB logged, {planned:.2f} GB planned, of {in_all:.2f} GB in all"
        )
        click.echo(line("  The plan's, over the log's", planned / logged, least=1))
        click.echo(line("  The same", planned / logged, most=_LARGEST_OVERESTIMATE))


def _in_new_process(work: Any, *arguments: Any) -> Any:
    """Runs a function in a new process, so that its peak memory is its own."""
    with new_process() as process:
        return process.submit(work, *arguments).result()


def _export(model: str, data: Path, repository: Path) -> tuple[float, float]:
    """Exports a model with random weights, and returns the seconds and the peak GB that it took."""
    with tempfile.TemporaryDirectory(dir=repository.parent) as scratch:
        _in_new_process(_write_random_model, data / "architectures", model, Path(scratch, model))
        return measure_export(Path(scratch, model), repository, "--defer-build", "--gpu-memory", str(_CARDS[model]))


def _write_random_model(architectures: Path, model: str, folder: Path) -> None:
    """Writes a model with random weights. They are in fp32, as the hub has them by default."""
    import torch
    from safetensors.torch import save_file

    from sdtriton.export.models.describe import describe_pipeline
    from sdtriton.export.settings import ExportSettings
    from sdtriton.export.sources import open_without_weights
    from sdtriton.export.sources.empty_models import empty_model
    from sdtriton.export.targets import cpu

    from .random_transformers import random_weight

    shutil.copytree(architectures / model, folder, copy_function=shutil.copyfile)
    for path in (folder, *folder.iterdir()):
        path.chmod(0o755)
    for tokenizer in folder.glob("tokenizer*"):
        for file in ("vocab.json", "merges.txt"):
            shutil.copyfile(architectures / "clip-tokenizer" / file, tokenizer / file)
    source = open_without_weights(str(folder)).source
    architecture = describe_pipeline(source, "sd", ExportSettings(cpu.TARGET, "torch", "fp32")).architecture
    torch.manual_seed(0)
    for component, stored in source.components.items():
        layers = empty_model(architecture.component_class(component, stored.config), stored.config)
        weights = {name: random_weight(name, weight.shape) for name, weight in layers.named_parameters()}
        file = "model" if hasattr(layers, "config_class") else "diffusion_pytorch_model"
        save_file(weights, folder / component / f"{file}.safetensors", {"format": "pt"})


def build_graph(repository: Path, graph: str, manifest: Manifest) -> dict[str, float]:
    """Builds one graph, and returns the build's time and peak memory, and the GB that its log gives."""
    import tensorrt_rtx_bindings as trt

    from sdtriton.export.targets.cuda.builder import build_plan, input_ranges

    path, start = repository / model_name("sd", graph) / GRAPH_FILE, time.monotonic()
    profiles = input_ranges(graph, manifest)
    # Without it, the log leaves out the memory that TensorRT-RTX would take as it runs.
    flags = [trt.BuilderFlag.REQUIRE_USER_ALLOCATION]
    with tempfile.TemporaryDirectory(dir=repository.parent) as scratch:
        log = "\n".join(
            build_plan(trt, path, profiles, Path(scratch, "plan"), Path(scratch, "cache"), print_progress, None, flags)
        )
    return {
        "seconds": time.monotonic() - start,
        "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
        "weights": max(map(int, re.findall(r"Total Weights Memory: (\d+)", log))) / 1e9,
        "scratch": max(map(int, re.findall(r"Total Activation Memory: (\d+)", log))) / 1e9,
    }


def _planned(repository: Path) -> tuple[float, float]:
    """Returns the planned GB of weights and scratch memory, which the log also gives, and the planned GB in all."""
    from sdtriton.export.memory.gpu import gpu_memory
    from sdtriton.export.memory.planning import stored_sizes
    from sdtriton.export.memory.serving_setup import ServingSetup

    manifest = read_manifest(repository, "sd")
    engines = {graph: record.engine for graph, record in manifest.graphs.items()}
    precisions = {graph: record.precision for graph, record in manifest.graphs.items()}
    setup = ServingSetup(manifest.limits, engines, precisions, manifest.profiles)
    memory = gpu_memory(stored_sizes(manifest, repository), setup)
    return (memory.weights + memory.scratch) / 1e9, manifest.gpu_bytes / 1e9


if __name__ == "__main__":
    main()
