"""Exports one pipeline into a repository."""

import hashlib
import shutil
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from pathlib import Path

import onnxruntime

from ..runtime.manifest import TOKENIZER_FILE, Defaults, GraphRecord, Manifest, model_name
from .configs import write_models
from .describe import choose_limits, describe_architecture, describe_scheduler, load_tokenizer
from .errors import explaining, explaining_build
from .graphs import GRAPH_CLASSES
from .onnx_files import RECIPE_VERSION
from .progress import about_graph
from .repository import replacing_pipeline
from .reuse import exported_pipelines, reuse_graph, reuse_plans
from .settings import Settings
from .source import Source
from .target import Report
from .tuning import read_tuning
from .writing import GraphWriter, graphs_from, precision_of

_LIBRARIES = ("sdtriton", "torch", "diffusers", "transformers", "onnxscript")


def export_pipeline(source: Source, repository: Path, name: str, settings: Settings, report: Report) -> Manifest:
    with (
        explaining(repository, f"export {source.label}", "check that it loads in diffusers"),
        replacing_pipeline(repository, name) as staging,
    ):
        exported = exported_pipelines(repository, name)
        tuning = read_tuning(repository, name)
        is_tuned = tuning is not None and tuning.source == source.label
        if tuning:
            report("Keeping the tuned defaults" if is_tuned else f"Not using the defaults tuned for {tuning.source}")
        tokenizer = load_tokenizer(source)
        architecture = describe_architecture(source, tokenizer)
        scheduler_class, scheduler_config = describe_scheduler(source)
        limits = choose_limits(architecture, settings)
        manifest = Manifest(
            name=name,
            source=source.label,
            vae=source.vae.label if source.vae else None,
            target=settings.target.name,
            engine=settings.engine,
            precision=settings.precision,
            architecture=architecture,
            defaults=Defaults(**tuning.defaults if tuning and is_tuned else {}),
            limits=limits,
            profiles=settings.target.plan_profiles(architecture, limits),
            scheduler_class=scheduler_class,
            scheduler_config=scheduler_config,
            graphs={},
            versions={**{library: version(library) for library in _LIBRARIES}, "onnxruntime": onnxruntime.__version__},
        )
        tokenizer_file = staging / model_name(name, "prepare") / TOKENIZER_FILE
        tokenizer_file.parent.mkdir(parents=True)
        tokenizer_file.write_text(tokenizer.backend_tokenizer.to_str(), encoding="utf-8")
        writer, digest = GraphWriter(source, manifest, settings, staging, report), cache(source.digest)
        for model, graph_class in GRAPH_CLASSES.items():
            precision = precision_of(model, settings)
            recipe = [RECIPE_VERSION, settings.engine, precision, model, architecture.text_length]
            # int8 is calibrated on the text encoder's outputs.
            made_from = [graph_class.component, *(["text_encoder"] if precision == "int8" else [])]
            recipe += [settings.target.name, *map(digest, made_from)]
            fingerprint = hashlib.sha256(str(recipe).encode()).hexdigest()
            records = _reuse(model, fingerprint, repository, exported, staging, name)
            for graph in records:
                about_graph(graph, report)("up to date")
            manifest.graphs.update(records or writer.write(model, fingerprint))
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
