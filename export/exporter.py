"""Writes one pipeline into a repository: its graphs, its weights, its Triton models and its manifest."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from ..client.reporting import Report
from ..model_repository.history import read_history
from ..model_repository.manifest_file import read_manifest, write_manifest
from ..model_repository.repository import replacing_pipeline
from ..model_repository.stored_versions import kept_numbers
from ..model_repository.tuning_file import Tuning, read_tuning, write_tuning
from ..pipeline.engines import TORCH
from ..pipeline.spec.manifest import GraphRecord, Manifest
from .errors import as_build_error, as_export_error
from .memory.memory_plan import MemoryPlan
from .memory.planning import plan_export, revise
from .models.describe import describe_pipeline
from .output.fingerprints import Fingerprints
from .output.staging import Staging, open_staging
from .output.triton_models import write_models
from .output.weights import store_weights
from .preview_decoder import store_preview_decoder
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
    """Exports into a staging folder, which replaces the repository's pipeline only once it is complete."""
    with (
        as_export_error(repository, f"export {source.label}", "check that it loads in diffusers"),
        open_staging(replacing_pipeline(repository, name, settings.versions_kept), repository, name, report) as staging,
    ):
        last_version = read_history(repository, name).last_version
        tuning = read_tuning(repository, name)
        manifest = _with_tuning(describe_pipeline(source, name, settings, staging.folder), tuning, report)
        report(_describe_model(manifest))
        fingerprints = Fingerprints(source, manifest.architecture, settings)
        if not _shares_as_planned(memory_plan, fingerprints, manifest, staging):
            alone = plan_export(source, repository, name, settings, may_share=False)
            cause = f"Its weights are not those of {memory_plan.budget.shared_with}"
            memory_plan = revise(memory_plan, alone, cause, report)
        memory_plan = _GraphExporter(source, manifest, settings, fingerprints, staging, report).export_all(memory_plan)
        manifest = memory_plan.applied_to(manifest)
        weights = store_weights(source, manifest, memory_plan.sizes, fingerprints, staging, report)
        preview_decoder = store_preview_decoder(source, manifest, fingerprints, staging, report)
        manifest = replace(manifest, weights=weights, preview_decoder=preview_decoder)

        if settings.defer_build:
            # The memory plan is applied again, to count the scratch memory of the TensorRT plans that are reused.
            manifest = memory_plan.applied_to(with_reusable_plans(manifest, staging))
        else:
            with as_build_error(repository, name):
                manifest = settings.target.build(manifest, memory_plan, staging, report)
        write_models(staging.folder, manifest, settings.target)
        if tuning:
            write_tuning(tuning, staging.folder / name)
        write_manifest(manifest, staging.folder)
    manifest = read_manifest(repository, name)
    report(_describe_version(manifest, last_version, kept_numbers(repository, name)))
    return manifest


def _shares_as_planned(
    memory_plan: MemoryPlan, fingerprints: Fingerprints, manifest: Manifest, staging: Staging
) -> bool:
    """Whether the graphs really are those of the pipeline, if any, whose memory they were planned to share."""
    return all(
        fingerprints.of_graph(graph, memory_plan.setup.engines[graph]) == other.graphs[graph].fingerprint
        for other in staging.exported
        if other.name == memory_plan.budget.shared_with
        for graph in traced_graphs(manifest.architecture)
    )


def _describe_version(manifest: Manifest, last_version: int, kept: list[int]) -> str:
    if manifest.version <= last_version:
        return f"Nothing has changed, so {manifest.name} is still version {manifest.version}"
    line = f"This is version {manifest.version} of {manifest.name}"
    if kept:
        line += f". Kept for `ops deploy rollback`: version {', '.join(map(str, kept))}"
    return line


def _describe_model(manifest: Manifest) -> str:
    architecture, defaults = manifest.architecture, manifest.defaults
    return (
        f"It is {', '.join([manifest.family, *manifest.adapters])}. Defaults: {architecture.native_width}x"
        f"{architecture.native_height}, {defaults.steps} steps, guidance {defaults.guidance_scale:g}"
    )


def _with_tuning(manifest: Manifest, tuning: Tuning | None, report: Report) -> Manifest:
    """Applies the defaults that `ops tune --apply` stored, if they were tuned for this same model."""
    if tuning and tuning.applies_to(manifest.source, manifest.defaults):
        report("Keeping the tuned defaults")
        return replace(manifest, defaults=replace(manifest.defaults, **tuning.defaults))
    if tuning:
        report(f"Not using the defaults tuned for {tuning.source}, since the model or its defaults differ")
    return manifest


@dataclass(frozen=True)
class _GraphExporter:
    """Puts each of a pipeline's graphs into the staging folder, and its record into `manifest.graphs`."""

    source: Source
    manifest: Manifest
    settings: ExportSettings
    fingerprints: Fingerprints
    staging: Staging
    report: Report

    def export_all(self, memory_plan: MemoryPlan) -> MemoryPlan:
        """Reuses or exports every graph. Returns the memory plan, revised for what the graphs turned out to need."""
        # These get no ONNX files, so a revised memory plan must leave them with PyTorch.
        on_torch = frozenset(graph for graph, engine in memory_plan.setup.engines.items() if engine == TORCH)
        memory_plan = memory_plan.with_constraints(on_torch=on_torch)
        for traced in traced_graphs(self.manifest.architecture):
            engine = memory_plan.setup.engines[traced]
            fingerprint = self.fingerprints.of_graph(traced, engine)
            records = self._reuse(traced, fingerprint) or self._export(traced, engine, fingerprint)
            self.manifest.graphs.update(records)
            memory_plan = _revise_for_records(memory_plan, records, self.report)
        return memory_plan

    def _reuse(self, traced: str, fingerprint: str) -> dict[str, GraphRecord]:
        """Takes over all the graphs that one trace makes, or none if any of them is out of date."""
        records: dict[str, GraphRecord] = {}
        for graph in graphs_from(traced, self.manifest.architecture):
            if not (record := self.staging.reuse_graph(graph, fingerprint)):
                for reused in records:
                    shutil.rmtree(self.staging.model_folder(reused), ignore_errors=True)
                return {}
            records[graph] = record
        for graph in records:
            self._reporter(graph)("up to date")
        return records

    def _export(self, traced: str, engine: str, fingerprint: str) -> dict[str, GraphRecord]:
        if engine == TORCH:
            records = self._records_for_torch(traced, fingerprint)
        else:
            writer = GraphWriter(self.source, self.manifest, self.settings, self.staging.folder, self.report)
            records = writer.write(traced, fingerprint)
        for graph, record in records.items():
            self.staging.keep_graph(graph, record)
        return records

    def _records_for_torch(self, traced: str, fingerprint: str) -> dict[str, GraphRecord]:
        """Describes graphs that PyTorch will run. They need no files, only a precision that doesn't overflow."""
        precision = precision_of(traced, self.manifest.architecture, self.settings)
        if precision == "fp16":
            architecture, report = self.manifest.architecture, self._reporter(traced)
            precision = load_in_safe_precision(traced, self.source, architecture, precision, report)[1]
        record = GraphRecord(fingerprint, error=0, files={}, precision=precision, engine=TORCH)
        for graph in graphs_from(traced, self.manifest.architecture):
            self._reporter(graph)(f"PyTorch runs it as it is, in {precision}")
        return dict.fromkeys(graphs_from(traced, self.manifest.architecture), record)

    def _reporter(self, graph: str) -> Report:
        return graph_reporter(graph, self.manifest, self.report)


def _revise_for_records(memory_plan: MemoryPlan, records: dict[str, GraphRecord], report: Report) -> MemoryPlan:
    """Revises the memory plan, which was made from the configs alone, for these exported graphs.

    Their weights may have needed fp32, and a graph whose ONNX file failed its check falls back to PyTorch.
    """
    precisions = {graph: record.precision for graph, record in records.items()}
    failed = {
        graph for graph, record in records.items() if not record.files and memory_plan.setup.engines[graph] != TORCH
    }
    revised = memory_plan.with_constraints(
        precisions=memory_plan.constraints.precisions | precisions, on_torch=memory_plan.constraints.on_torch | failed
    )
    if revised.constraints == memory_plan.constraints:
        return memory_plan
    graph = next(iter(records))
    cause = f"The {graph} needs {precisions[graph]}"
    if failed:
        cause = f"PyTorch runs the {min(failed)}"
    return revise(memory_plan, revised, cause, report)
