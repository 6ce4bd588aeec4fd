"""Exports one pipeline into a repository."""

import shutil
from dataclasses import replace
from pathlib import Path

from ..client.reporting import Report
from ..model_repository.manifest_file import write_manifest
from ..model_repository.repository import replacing_pipeline
from ..model_repository.tuning_file import Tuning, read_tuning, write_tuning
from ..pipeline.engines import TORCH
from ..pipeline.spec.manifest import GraphRecord, Manifest
from .errors import as_build_error, as_export_error
from .memory.memory_plan import MemoryPlan
from .memory.planning import revise
from .models.describe import describe_pipeline
from .output.fingerprints import Fingerprints
from .output.staging import Staging, open_staging
from .output.triton_models import write_models
from .output.weights import store_weights
from .progress import graph_reporter
from .settings import ExportSettings
from .sources.source import Source
from .targets.cuda.engines import with_reusable_plans
from .tracing.graphs import traced_graphs
from .tracing.precision import load_in_safe_precision, precision_of
from .tracing.writing import GraphWriter, graphs_from


def export_pipeline(
    source: Source, memory_plan: MemoryPlan, repository: Path, name: str, settings: ExportSettings, report: Report
) -> Manifest:
    with (
        as_export_error(repository, f"export {source.label}", "check that it loads in diffusers"),
        open_staging(replacing_pipeline(repository, name), repository, name, report) as staging,
    ):
        folder, tuning = staging.folder, read_tuning(repository, name)
        manifest = _with_tuning(describe_pipeline(source, name, settings, folder), tuning, report)
        architecture, defaults = manifest.architecture, manifest.defaults
        report(
            f"It is {', '.join([manifest.family, *manifest.adapters])}. Defaults: {architecture.native_width}x"
            f"{architecture.native_height}, {defaults.steps} steps, guidance {defaults.guidance_scale:g}"
        )
        fingerprints = Fingerprints(source, architecture, settings)
        # These get no ONNX files, so a later change of plan must leave them with PyTorch.
        memory_plan = memory_plan.with_constraints(
            on_torch=frozenset(graph for graph, engine in memory_plan.setup.engines.items() if engine == TORCH)
        )
        for model in traced_graphs(architecture):
            engine = memory_plan.setup.engines[model]
            fingerprint = fingerprints.of_graph(model, engine)
            records = _reuse(model, fingerprint, manifest, staging, report)
            if not records:
                records = _make(model, engine, fingerprint, source, manifest, settings, staging, report)
            manifest.graphs.update(records)
            memory_plan = _revise_for_records(memory_plan, records, report)
        if settings.target.on_gpu or settings.engine == TORCH:
            manifest = replace(manifest, weights=store_weights(source, manifest, fingerprints, staging, report))

        if settings.defer_build:
            manifest = memory_plan.applied_to(with_reusable_plans(memory_plan.applied_to(manifest), staging))
        else:
            with as_build_error(repository, name):
                manifest = settings.target.build(memory_plan.applied_to(manifest), memory_plan, staging, report)
        write_models(folder, manifest, settings.target)
        if tuning:
            write_tuning(tuning, folder / name)
        write_manifest(manifest, folder)
    return manifest


def _with_tuning(manifest: Manifest, tuning: Tuning | None, report: Report) -> Manifest:
    if tuning and tuning.applies_to(manifest.source, manifest.defaults):
        report("Keeping the tuned defaults")
        return replace(manifest, defaults=replace(manifest.defaults, **tuning.defaults))
    if tuning:
        report(f"Not using the defaults tuned for {tuning.source}, since the model or its defaults differ")
    return manifest


def _reuse(
    model: str, fingerprint: str, manifest: Manifest, staging: Staging, report: Report
) -> dict[str, GraphRecord]:
    """All of a model's graphs, or none."""
    records: dict[str, GraphRecord] = {}
    for graph in graphs_from(model):
        if not (record := staging.reuse_graph(graph, fingerprint)):
            for taken in records:
                shutil.rmtree(staging.model_folder(taken), ignore_errors=True)
            return {}
        records[graph] = record
    for graph in records:
        graph_reporter(graph, manifest, report)("up to date")
    return records


def _make(
    model: str,
    engine: str,
    fingerprint: str,
    source: Source,
    manifest: Manifest,
    settings: ExportSettings,
    staging: Staging,
    report: Report,
) -> dict[str, GraphRecord]:
    if engine == TORCH:
        report, precision = graph_reporter(model, manifest, report), precision_of(model, settings)
        if precision == "fp16":
            precision = load_in_safe_precision(model, source, manifest.architecture, precision, report)[1]
        records = dict.fromkeys(graphs_from(model), GraphRecord(fingerprint, 0, {}, precision, TORCH))
        for graph in records:
            graph_reporter(graph, manifest, report)(f"PyTorch runs it as it is, in {precision}")
    else:
        records = dict(GraphWriter(source, manifest, settings, staging.folder, report).write(model, fingerprint))
    for graph, record in records.items():
        staging.keep_graph(graph, record)
    return records


def _revise_for_records(memory_plan: MemoryPlan, records: dict[str, GraphRecord], report: Report) -> MemoryPlan:
    """The plan was made from the configs. The weights may ask for fp32, and an ONNX file may have missed its check."""
    precisions = {graph: record.precision for graph, record in records.items()}
    missed = {
        graph for graph, record in records.items() if not record.files and memory_plan.setup.engines[graph] != TORCH
    }
    revised = memory_plan.with_constraints(
        precisions=memory_plan.constraints.precisions | precisions, on_torch=memory_plan.constraints.on_torch | missed
    )
    if revised.constraints == memory_plan.constraints:
        return memory_plan
    cause = f"PyTorch runs the {min(missed)}" if missed else f"The {next(iter(records))} needs fp32"
    return revise(memory_plan, revised, cause, report)
