"""Builds and checks a pipeline's engines, keeping those that are up to date."""

import hashlib
import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ...pipeline.engines import ONNXRUNTIME, TENSORRT
from ...pipeline.engines.device import open_device
from ...pipeline.engines.opening import open_on_cpu, open_on_gpu
from ...pipeline.engines.tensorrt_library import tensorrt_version
from ...pipeline.spec.graph_inputs import input_shapes
from ...pipeline.spec.manifest import FLOAT_GRAPH_FILE, GRAPH_FILE, PLAN_FILE, Manifest, PlanRecord, model_name
from ..progress import about_graph
from ..reuse import plan_fingerprint
from ..sources.source import sha256_of
from ..target import Report
from ..timing import describe_int8_speed, time_graph
from .builder import InputRanges, build_plan
from .check import check_engine


def build_plans(trt: Any, gpu: str, manifest: Manifest, staging: Path, repository: Path, report: Report) -> Manifest:
    version = tensorrt_version(trt)
    # Outside the staging folder, so that what a failed build measured is not lost.
    timing_cache = repository / f".timing-cache-{hashlib.sha256(f'{version} {gpu}'.encode()).hexdigest()[:12]}"
    plans = dict(manifest.plans)
    for graph in manifest.graphs:
        say = about_graph(graph, manifest, report)
        if graph in plans and (plans[graph].tensorrt, plans[graph].gpu) == (version, gpu):
            say("engine up to date")
            continue
        start = time.monotonic()
        say(f"building for {gpu} with TensorRT {version}")
        folder = staging / model_name(manifest.name, graph)
        # It may be a link to the plan that is being served.
        (folder / PLAN_FILE).unlink(missing_ok=True)
        build_plan(trt, folder / GRAPH_FILE, input_ranges(graph, manifest), folder / PLAN_FILE, timing_cache, say)
        say("checking the engine")
        device = open_device("cuda:0")
        engine: Any = open_on_gpu(TENSORRT, graph, folder, manifest, device)
        plans[graph] = PlanRecord(
            fingerprint=plan_fingerprint(graph, manifest),
            tensorrt=version,
            gpu=gpu,
            size=(folder / PLAN_FILE).stat().st_size,
            sha256=sha256_of(folder / PLAN_FILE),
            scratch_sizes=engine.binder.scratch_sizes,
            error=check_engine(graph, engine, open_on_cpu(ONNXRUNTIME, graph, folder), manifest, device),
        )
        usual, is_int8 = manifest.profiles[graph][0].usual, (folder / FLOAT_GRAPH_FILE).exists()
        seconds = time_graph(engine, graph, manifest.architecture, usual, device) if is_int8 else 0
        del engine  # The next build needs the GPU's memory.
        if is_int8:
            say("building the float UNet too, to time int8 against it")
            with TemporaryDirectory(dir=staging) as twin:
                plan = Path(twin, PLAN_FILE)
                plan.parent.mkdir()
                build_plan(trt, folder / FLOAT_GRAPH_FILE, input_ranges(graph, manifest)[:1], plan, timing_cache, say)
                twin_seconds = time_graph(
                    open_on_gpu(TENSORRT, graph, Path(twin), manifest, device),
                    graph,
                    manifest.architecture,
                    usual,
                    device,
                )
            say(describe_int8_speed(seconds, twin_seconds, "fp16"))
        say(f"engine done in {time.monotonic() - start:.0f} s, error {plans[graph].error:.0e}")
    return replace(manifest, plans=plans)


def check_cuda_provider(manifest: Manifest, staging: Path, report: Report) -> None:
    """ONNX Runtime compiles nothing, but its graphs get the same check."""
    device = open_device("cuda:0")
    for graph in manifest.graphs:
        folder = staging / model_name(manifest.name, graph)
        error = check_engine(
            graph,
            open_on_gpu(ONNXRUNTIME, graph, folder, manifest, device),
            open_on_cpu(ONNXRUNTIME, graph, folder),
            manifest,
            device,
        )
        about_graph(graph, manifest, report)(f"checked on the GPU, error {error:.0e}")


def input_ranges(graph: str, manifest: Manifest) -> list[InputRanges]:
    ranges = []
    for profile in manifest.profiles[graph]:
        shapes = [input_shapes(graph, end, manifest.architecture) for end in profile.shapes]
        ranges.append({name: tuple(end[name] for end in shapes) for name in shapes[0]})
    return ranges
