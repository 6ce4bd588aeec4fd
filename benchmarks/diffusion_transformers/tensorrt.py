"""Builds two blocks of each transformer's true width in TensorRT-RTX, which needs no GPU, for 1024 px."""

import tempfile
from dataclasses import replace
from pathlib import Path

from sdtriton.ops.options import print_progress

from ..processes import new_process
from ..rtx import build_graph
from ..speed.serving import Figures

_GRAPH = "transformer"


def measure_builds(folder: Path) -> Figures:
    figures: Figures = {}
    for name in ("sd35", "klein", "z-image", "flux1"):
        with new_process() as process, tempfile.TemporaryDirectory(dir=folder) as scratch:
            figures |= process.submit(_build, name, Path(scratch)).result()
    return figures


def _build(name: str, folder: Path) -> Figures:
    """Only the transformer is exported. Export checks its graph against PyTorch, and this raises if it is wrong."""
    from sdtriton.export.memory.gpu import scratch_bytes, weight_bytes
    from sdtriton.export.memory.profiles import plan_profiles
    from sdtriton.export.memory.serving_setup import ServingSetup
    from sdtriton.export.memory.sizes import measure_sizes
    from sdtriton.export.models.describe import describe_pipeline
    from sdtriton.export.settings import ExportSettings
    from sdtriton.export.sources import open_source
    from sdtriton.export.targets import cuda
    from sdtriton.export.tracing.writing import GraphWriter, graphs_from
    from sdtriton.pipeline.engines import TENSORRT

    from ..random_transformers import MODELS, write_random_model

    write_random_model(name, "two blocks", folder / "model")
    source = open_source(str(folder / "model"))
    settings = ExportSettings(cuda.TARGET, TENSORRT, "fp16", max_size=(1024, 1024), max_batch=2)
    manifest = describe_pipeline(source, "sd", settings)
    architecture = manifest.architecture
    manifest = replace(manifest, profiles=plan_profiles(architecture, manifest.limits))
    records = GraphWriter(source, manifest, settings, folder, print_progress).write(_GRAPH, "")
    builds = {graph: build_graph(folder, graph, manifest) for graph in graphs_from(_GRAPH, architecture)}

    sizes = measure_sizes(architecture, {component: each.config for component, each in source.components.items()})
    precision, title, build = records[_GRAPH].precision, MODELS[name].title, builds[_GRAPH]
    setup = ServingSetup(manifest.limits, {_GRAPH: TENSORRT}, {_GRAPH: precision}, manifest.profiles)
    return {
        f"{title} in {precision}: the build, s": build["seconds"],
        f"{title}: scratch memory in the log, GB": build["scratch"],
        f"planned over logged scratch, {title}": scratch_bytes(sizes, setup, _GRAPH) / 1e9 / build["scratch"],
        f"planned over logged weights, {title}": weight_bytes(sizes, setup, _GRAPH) / 1e9 / build["weights"],
    }
