"""Runs an export, a dry run or a build from start to end. The `ops` commands call these, so start reading here.

torch takes seconds to import, and the plain client doesn't have it. So each function imports what it needs as late
as it can, after the checks that can fail quickly.
"""

import gc
from pathlib import Path
from typing import TYPE_CHECKING

from ..client.reporting import Report
from ..pipeline.spec.manifest import Manifest
from .errors import ExportError, as_export_error
from .quiet import silence_libraries
from .settings import ExportSettings, SourceOptions
from .target import target_of

if TYPE_CHECKING:
    from .memory.memory_plan import MemoryPlan


def export_model(
    model: str,
    repository: Path,
    name: str,
    settings: ExportSettings,
    report: Report,
    source_options: SourceOptions | None = None,
) -> None:
    """Exports `model`, as `--model` names it, into the repository as the pipeline `name`."""
    # In this order, so that missing hardware is named before a download, and a wrong --model before torch's import.
    if not settings.defer_build:
        settings.target.require_builder(settings.engine, settings.precision)

    from .sources import open_without_weights

    pending = open_without_weights(model, source_options, settings.overrides.prediction_type)
    source = pending.source if pending.needs_download else pending.with_weights()
    report(f"Exporting {source.label} as {name}")
    if settings.hooks:
        report(f"Its hooks are {' and '.join(settings.hooks.functions)}, from {settings.hooks.name}")
    if source.class_of("safety_checker") and "safety_checker" not in source.components:
        report("It has no safety checker, so pictures are not screened.")
    _prepare_libraries()

    from .exporter import export_pipeline
    from .memory.planning import memory_plan_notes, plan_export
    from .memory.summary import describe_memory_plan, explain_shortfall
    from .models.describe import check_default_prompts

    with as_export_error(repository, f"plan for {source.label}", "check that it loads in diffusers"):
        memory_plan = plan_export(source, repository, name, settings)
        if memory_plan.is_refused:
            raise ExportError(explain_shortfall(memory_plan))
        check_default_prompts(source, name, settings, memory_plan.setup.profiles)
        report("\n".join([*describe_memory_plan(memory_plan), *memory_plan_notes(memory_plan, repository, name)]))
    # The weights are downloaded only now, so that nothing large is fetched for a pipeline that won't fit.
    if pending.needs_download:
        source = pending.with_weights()
    manifest = export_pipeline(source, memory_plan, repository, name, settings, report)
    _report_fallbacks(manifest, report)


def plan_dry_run(
    model: str, repository: Path, name: str, settings: ExportSettings, source_options: SourceOptions
) -> tuple["MemoryPlan", list[str]]:
    """Returns the memory plan that an export would have, and its notes for the user. It reads only the configs."""
    from .sources import open_without_weights

    source = open_without_weights(model, source_options, settings.overrides.prediction_type).source
    _prepare_libraries()

    from .memory.planning import memory_plan_notes, plan_export

    with as_export_error(repository, f"plan for {source.label}", "check that it loads in diffusers"):
        memory_plan = plan_export(source, repository, name, settings, is_dry_run=True)
        return memory_plan, memory_plan_notes(memory_plan, repository, name)


def build_pipelines(repository: Path, manifests: list[Manifest], report: Report, retry: bool = False) -> None:
    """Builds these pipelines' engines for this machine. With `retry`, builds that failed here are tried again."""
    for manifest in manifests:
        target = target_of(manifest)
        if target.has_build:
            target.require_builder(manifest.engine, manifest.precision)
    silence_libraries()

    from .build import build_pipeline

    for manifest in manifests:
        if target_of(manifest).has_build:
            report(f"Building {manifest.name}")
            _report_fallbacks(build_pipeline(repository, manifest.name, report, retry), report)
        else:
            report(f"{manifest.name} was exported for the {manifest.target}, and needs no build")


def _report_fallbacks(manifest: Manifest, report: Report) -> None:
    """Repeats which graphs fell back to PyTorch. This comes at the end, where the user will see it."""
    for graph, record in manifest.graphs.items():
        if record.fallback_reason:
            report(f"Note: PyTorch runs the {graph}. {record.fallback_reason}.")


def _prepare_libraries() -> None:
    # Tracing makes millions of objects, and with the usual threshold a fifth of the time goes to collecting.
    gc.set_threshold(100_000)
    silence_libraries()
