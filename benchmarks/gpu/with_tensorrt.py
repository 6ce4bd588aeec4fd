"""TensorRT engines for a diffusers pipeline's models, by export's own steps. Each file that is finished is kept."""

import re
import shutil
import sys
from pathlib import Path
from typing import Any

import torch

from sdtriton.export.passes.deep_cache import add_features_output
from sdtriton.export.passes.editing import read_graph, write_graph
from sdtriton.export.passes.plain_attention import write_with_plain_attention
from sdtriton.export.targets.cuda.builder import build_plan, input_ranges
from sdtriton.export.tracing.onnx_files import RECIPE_VERSION, write_onnx
from sdtriton.pipeline.engines import ONNXRUNTIME, TENSORRT, Engine
from sdtriton.pipeline.engines.device import Device
from sdtriton.pipeline.engines.opening import open_on_cpu, open_on_gpu
from sdtriton.pipeline.engines.tensorrt_library import import_tensorrt
from sdtriton.pipeline.spec.manifest import FUSED_GRAPH_FILE, GRAPH_FILE, PLAN_FILE, Manifest

# No request here has a `cache_interval`.
_GRAPHS = ("text_encoder", "unet", "vae_encoder", "vae_decoder")


def tensorrt_engines(pipeline: Any, manifest: Manifest, device: Device, parent: Path) -> dict[str, Engine]:
    """It takes over the pipeline's models. A rehearsal builds with TensorRT-RTX, and runs the files on ONNX Runtime."""
    is_rehearsal = device.torch_device.type == "cpu"
    if is_rehearsal:
        import tensorrt_rtx_bindings as trt

        gpu = "cpu"
    else:
        trt, gpu = import_tensorrt(), torch.cuda.get_device_name(device.torch_device)
    # Random weights differ from one GPU or PyTorch to the next.
    root = parent / re.sub(r"[^\w.]+", "-", f"{gpu} {torch.__version__} {trt.__version__} {RECIPE_VERSION}")
    for graph in _GRAPHS:
        if not (root / graph).exists():
            _say(f"Tracing the {graph}")
            _trace(graph, pipeline, manifest, root / graph)
        if not (plan := root / graph / PLAN_FILE).exists():
            _say(f"Building the {graph}")
            build_plan(trt, root / graph / GRAPH_FILE, input_ranges(graph, manifest), plan, root / "timing", _say)
    if is_rehearsal:
        return {graph: open_on_cpu(ONNXRUNTIME, graph, root / graph) for graph in _GRAPHS}
    return {graph: open_on_gpu(TENSORRT, graph, root / graph, manifest, device) for graph in _GRAPHS}


def _trace(graph: str, pipeline: Any, manifest: Manifest, folder: Path) -> None:
    unfinished = folder.with_suffix(".partial")
    shutil.rmtree(unfinished, ignore_errors=True)
    path = unfinished / GRAPH_FILE
    write_onnx(manifest.architecture.make_module(graph, pipeline.components).cpu().half(), path)
    if graph in manifest.architecture.denoisers:
        traced = read_graph(path)
        add_features_output(traced)
        write_graph(traced, path)
    write_with_plain_attention(path, unfinished / FUSED_GRAPH_FILE)
    unfinished.rename(folder)


def _say(news: str) -> None:
    print(news, file=sys.stderr, flush=True)
