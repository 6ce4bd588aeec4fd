"""Exports one pipeline into a repository."""

import gc
import hashlib
import time
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from pathlib import Path

import onnxruntime

from ..runtime.engines import TENSORRT
from ..runtime.manifest import (
    FUSED_GRAPH_FILE,
    GRAPH_FILE,
    GRAPH_FOLDER,
    TOKENIZER_FILE,
    Defaults,
    GraphRecord,
    Manifest,
    model_name,
)
from .configs import write_models
from .describe import choose_limits, describe_architecture, describe_scheduler, load_tokenizer
from .errors import explaining, explaining_build
from .graphs import GRAPH_CLASSES
from .onnx_files import RECIPE_VERSION, check_onnx, compute_references, write_onnx
from .overflow import FP16_SAFE_PEAK, peak_value
from .plain_attention import write_with_plain_attention
from .progress import about_graph
from .repository import replacing_pipeline
from .reuse import describe_files, exported_pipelines, reuse_graph, reuse_plans
from .settings import Settings
from .source import Source
from .target import Report

_LIBRARIES = ("sdtriton", "torch", "diffusers", "transformers", "onnxscript")


def export_pipeline(source: Source, repository: Path, name: str, settings: Settings, report: Report) -> Manifest:
    with (
        explaining(repository, f"export {source.label}", "check that it loads in diffusers"),
        replacing_pipeline(repository, name) as staging,
    ):
        exported = exported_pipelines(repository, name)
        tokenizer = load_tokenizer(source)
        architecture = describe_architecture(source, tokenizer)
        scheduler_class, scheduler_config = describe_scheduler(source)
        limits = choose_limits(architecture, settings.max_size, settings.max_batch)
        manifest = Manifest(
            name=name,
            source=source.label,
            target=settings.target.name,
            engine=settings.engine,
            precision=settings.precision,
            architecture=architecture,
            defaults=Defaults(),
            limits=limits,
            profiles=settings.target.plan_profiles(architecture, limits),
            scheduler_class=scheduler_class,
            scheduler_config=scheduler_config,
            graphs={},
            versions={**{library: version(library) for library in _LIBRARIES}, "onnxruntime": onnxruntime.__version__},
        )
        digest = cache(source.digest)
        for graph, graph_class in GRAPH_CLASSES.items():
            say = about_graph(graph, report)
            recipe = [RECIPE_VERSION, manifest.engine, manifest.precision, graph, architecture.text_length]
            fingerprint = hashlib.sha256(f"{recipe} {digest(graph_class.component)}".encode()).hexdigest()
            folder = staging / model_name(name, graph)
            record = reuse_graph(graph, fingerprint, repository, exported, folder)
            if record:
                say("up to date")
            manifest.graphs[graph] = record or _write_graph(graph, fingerprint, source, manifest, folder, say)
        write_models(staging, manifest, settings.target)
        tokenizer_file = staging / model_name(name, "prepare") / TOKENIZER_FILE
        tokenizer_file.write_text(tokenizer.backend_tokenizer.to_str(), encoding="utf-8")
        manifest = replace(manifest, plans=reuse_plans(manifest, repository, exported, staging))
        if not settings.defer_build:
            with explaining_build(repository, name):
                manifest = settings.target.build(manifest, staging, repository, report)
        manifest.write(staging)
    return manifest


def _write_graph(
    name: str, fingerprint: str, source: Source, manifest: Manifest, model_folder: Path, say: Report
) -> GraphRecord:
    start = time.monotonic()
    say("loading")
    graph = GRAPH_CLASSES[name](source, manifest.architecture)
    references = compute_references(graph)
    precision = manifest.precision
    if precision == "fp16" and (peak := peak_value(graph)) > FP16_SAFE_PEAK:
        say(f"kept in fp32, since its values reach {peak:,.0f} and fp16 ends at 65,504")
        precision = "fp32"
    say("writing ONNX")
    # Converting the ONNX file afterwards instead gives three times the error.
    write_onnx(graph.half() if precision == "fp16" else graph, model_folder / GRAPH_FILE)
    # Let PyTorch's weights go before ONNX Runtime loads its own.
    del graph
    gc.collect()
    files = [model_folder / GRAPH_FILE]
    if manifest.engine == TENSORRT and write_with_plain_attention(files[0], model_folder / FUSED_GRAPH_FILE):
        files.append(model_folder / FUSED_GRAPH_FILE)
    say("checking against PyTorch")
    error = max(check_onnx(name, file, references, precision) for file in files)
    record = GraphRecord(fingerprint, error, describe_files(model_folder / GRAPH_FOLDER), precision)
    say(f"done in {time.monotonic() - start:.0f} s, error {error:.0e}")
    return record
