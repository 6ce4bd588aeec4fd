"""Exports one pipeline into a repository."""

import hashlib
import shutil
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from ..pipeline.engines import TORCH
from ..pipeline.spec.manifest import GraphRecord, Manifest, model_name
from .configs import write_models
from .describe import describe_pipeline
from .errors import explaining, explaining_build
from .graphs import load_graph, traced_graphs
from .onnx_files import RECIPE_VERSION
from .progress import about_graph
from .repository import replacing_pipeline
from .reuse import exported_pipelines, reuse_graph, reuse_plans
from .settings import Settings
from .sources.lora import read_lora
from .sources.source import TEXT_ENCODERS, Source, sha256_once
from .target import Report
from .tuning import read_tuning
from .weights import reuse_weights, store_weights
from .writing import GraphWriter, graphs_from, precision_of, safe_precision


def export_pipeline(source: Source, repository: Path, name: str, settings: Settings, report: Report) -> Manifest:
    with (
        explaining(repository, f"export {source.label}", "check that it loads in diffusers"),
        replacing_pipeline(repository, name) as staging,
    ):
        exported, tuning = exported_pipelines(repository, name), read_tuning(repository, name)
        manifest, loras = describe_pipeline(source, name, settings, staging), _loras_by_component(source)
        if tuning and tuning.holds_for(source.label, manifest.defaults):
            report("Keeping the tuned defaults")
            manifest = replace(manifest, defaults=replace(manifest.defaults, **tuning.defaults))
        elif tuning:
            report(f"Not using the defaults tuned for {tuning.source}, since the model or its defaults differ")
        architecture, defaults = manifest.architecture, manifest.defaults
        report(
            f"It is {', '.join([manifest.family, *manifest.adapters])}. Defaults: {architecture.native_width}x"
            f"{architecture.native_height}, {defaults.steps} steps, guidance {defaults.guidance_scale:g}"
        )
        writer = GraphWriter(source, manifest, settings, staging, report)
        for model in traced_graphs(architecture):
            fingerprint = _fingerprint(model, architecture.components_of(model), source, loras, settings)
            if settings.engine == TORCH:
                say = about_graph(model, manifest, report)
                precision = precision_of(model, settings)
                if precision == "fp16":
                    precision = safe_precision(load_graph(model, source, architecture), precision, say)
                record = GraphRecord(fingerprint, 0, {}, precision, TORCH)
                manifest.graphs.update(dict.fromkeys(graphs_from(model), record))
                continue
            records = _reuse(model, fingerprint, repository, exported, staging, name)
            for graph in records:
                about_graph(graph, manifest, report)("up to date")
            manifest.graphs.update(records or writer.write(model, fingerprint))
        if settings.engine == TORCH:
            for component in source.parts:
                users = [
                    each for graph, each in manifest.graphs.items() if component in architecture.components_of(graph)
                ]
                precision = "fp32" if any(each.precision == "fp32" for each in users) else "fp16"
                folder = manifest.weights_folder(staging, component)
                manifest.weights[component] = reuse_weights(
                    component, users[0].fingerprint, repository, exported, folder
                ) or store_weights(component, precision, users[0].fingerprint, source, manifest, staging)
        manifest = replace(manifest, engine=manifest.graphs["unet"].engine)
        write_models(staging, manifest, settings.target)
        if tuning:
            tuning.write(staging / name)
        manifest = replace(manifest, plans=reuse_plans(manifest, repository, exported, staging))
        if not settings.defer_build:
            with explaining_build(repository, name):
                manifest = settings.target.build(manifest, staging, repository, report)
        manifest.write(staging)
    return manifest


def _loras_by_component(source: Source) -> dict[str, list[tuple[str, float]]]:
    """Each one's checksum and scale. This reads them all, so one that doesn't fit fails before a graph is written."""
    loras = defaultdict(list)
    for path, scale in source.loras:
        for component in read_lora(path, source):
            loras[component].append((sha256_once(path), scale))
    return loras


def _fingerprint(
    model: str,
    components: tuple[str, ...],
    source: Source,
    loras: dict[str, list[tuple[str, float]]],
    settings: Settings,
) -> str:
    precision = precision_of(model, settings)
    recipe: list[object] = [RECIPE_VERSION, settings.target.name, settings.engine, precision, model]
    # int8 is calibrated on the text encoder's outputs.
    for component in (*components, *(TEXT_ENCODERS if precision == "int8" else ())):
        if component in source.parts:
            recipe += [source.digest(component), loras.get(component)]
        if component == "text_encoder":
            recipe += [source.clip_skip, [sha256_once(path) for path, _ in source.embeddings]]
        if component == "vae" and precision == "fp16":
            # SDXL's is kept in fp32.
            recipe.append(len(source.text_encoders))
    return hashlib.sha256(str(recipe).encode()).hexdigest()


def _reuse(
    model: str, fingerprint: str, repository: Path, exported: list[Manifest], staging: Path, name: str
) -> dict[str, GraphRecord]:
    """All of a model's graphs, or none."""
    records: dict[str, GraphRecord] = {}
    for graph in graphs_from(model):
        if not (record := reuse_graph(graph, fingerprint, repository, exported, staging / model_name(name, graph))):
            for taken in records:
                shutil.rmtree(staging / model_name(name, taken))
            return {}
        records[graph] = record
    return records
