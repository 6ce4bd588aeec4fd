"""Makes the memory plan for an export, or for `ops build`, from the configs, this machine and the repository."""

import shutil
from dataclasses import replace
from pathlib import Path

from ...client.reporting import Report
from ...hardware import cgroups
from ...model_repository.repository import exported_pipelines
from ...pipeline.spec.cpu_memory import MARGIN
from ...pipeline.spec.manifest import Manifest, MemoryRecord
from ...pipeline.spec.sharing import have_same_graphs
from ..errors import ExportError
from ..models.describe import describe_pipeline
from ..settings import ExportSettings
from ..sources.source import Source, read_config
from ..target import target_of
from ..tracing.precision import expected_precisions
from .budget import DEFERRED_BYTES, MemoryBudget, budget_of, card_budget
from .engine_rules import check_engine_choice, with_torch_only_graphs
from .host import disk_bytes, export_host_bytes
from .memory_plan import MemoryPlan
from .search import PlanConstraints
from .sizes import ModelSizes, measure_sizes
from .summary import describe_memory_plan, explain_choices, explain_shortfall, gigabytes


def plan_export(
    source: Source,
    repository: Path,
    name: str,
    settings: ExportSettings,
    is_dry_run: bool = False,
    may_share: bool = True,
) -> MemoryPlan:
    """Makes the memory plan for an export, and writes nothing.

    The only weights that it reads are those of an SDXL VAE in a single file, and it reads none in a dry run.
    With `may_share`, it takes on another pipeline's memory plan if it seems to have the same graphs.
    """
    described = describe_pipeline(source, name, settings, is_dry_run=is_dry_run)
    architecture = described.architecture
    sizes = measure_sizes(architecture, {component: stored.config for component, stored in source.components.items()})
    constraints = PlanConstraints(
        settings.engine,
        expected_precisions(source, architecture, settings, reads_weights=not is_dry_run),
        settings.is_engine_fixed,
        settings.max_size,
        settings.max_batch,
        settings.vae_tile,
    )
    constraints = with_torch_only_graphs(constraints, sizes, settings.precision, settings.target.on_gpu)
    check_engine_choice(settings, constraints, architecture)
    pipelines = exported_pipelines(repository, name)
    budget = _export_budget(name, settings, pipelines, is_dry_run)
    memory_plan = MemoryPlan(sizes, constraints, budget, settings.target.on_gpu)
    if not (may_share and memory_plan.on_gpu):
        return memory_plan
    others = [each for each in pipelines if each.name != name]
    for other in (each for each in others if _model_of(each) == _model_of(described)):
        budget = _export_budget(other.name, settings, _without_copies_of(other, others), is_dry_run)
        shared = replace(memory_plan, budget=budget._replace(shared_with=other.name))
        shared = shared.with_constraints(precisions={graph: each.precision for graph, each in other.graphs.items()})
        if shared.fits and have_same_graphs(shared.applied_to(other), other):
            return shared
    return memory_plan


def _model_of(manifest: Manifest) -> tuple[object, ...]:
    """What the configs tell of a pipeline's graphs. Only the weights can confirm that two have the same."""
    return manifest.source, manifest.vae, manifest.adapters, manifest.architecture, manifest.target, manifest.precision


def _without_copies_of(manifest: Manifest, pipelines: list[Manifest]) -> list[Manifest]:
    """Leaves out the other pipelines that have the same graphs, since they take next to nothing beside this one."""
    return [each for each in pipelines if each.name == manifest.name or not have_same_graphs(each, manifest)]


def plan_build(manifest: Manifest, repository: Path, pipelines: list[Manifest]) -> MemoryPlan | None:
    """Returns the export's own memory plan, or a smaller one if this GPU has less memory available.

    A pipeline of manifest format 1 has none.
    """
    memory, limits = manifest.memory, manifest.limits
    if not memory:
        return None
    constraints = PlanConstraints(
        memory.engine,
        {graph: record.precision for graph, record in manifest.graphs.items()},
        is_engine_fixed=True,
        max_size=(limits.max_width, limits.max_height),
        max_batch=limits.max_batch,
        vae_tile=limits.vae_tile,
        on_torch=frozenset(manifest.graphs) - set(manifest.compiled_graphs),
    )
    budget = card_budget(*target_of(manifest).gpu_memory(), manifest.name, _without_copies_of(manifest, pipelines))
    if budget.available_bytes >= memory.room_bytes:
        budget = _as_exported(memory)
    sizes = stored_sizes(manifest, repository)
    constraints = with_torch_only_graphs(constraints, sizes, manifest.precision, on_gpu=True)
    memory_plan = MemoryPlan(sizes, constraints, budget, on_gpu=True)
    return memory_plan.without_flags([flag for flag in memory_plan.flags if flag not in memory.flags])


def stored_sizes(manifest: Manifest, repository: Path) -> ModelSizes:
    """Measures an exported pipeline, from the configs beside its PyTorch weights."""
    configs = {
        component: read_config(manifest.name, manifest.weights_folder(repository, component), "config.json")
        for component in manifest.weights
    }
    return measure_sizes(manifest.architecture, configs)


def revise(memory_plan: MemoryPlan, revised: MemoryPlan, cause: str, report: Report) -> MemoryPlan:
    """Accepts a revised memory plan, and reports it if the setup changed. Raises ExportError if it doesn't fit.

    `cause` is what came to light after the first one was made.
    """
    if revised.is_refused:
        raise ExportError(f"{cause}. {explain_shortfall(revised)}")
    if revised.setup != memory_plan.setup:
        report(f"{cause}, so the plan changes.")
        for line in (*describe_memory_plan(revised), *explain_choices(revised)):
            report(line)
    return revised


def memory_plan_notes(memory_plan: MemoryPlan, repository: Path, name: str) -> list[str]:
    """Returns what the user should know of the memory plan besides its figures: trade-offs and warnings."""
    if memory_plan.is_refused:
        return [f"{explain_shortfall(memory_plan)}."]
    notes = explain_choices(memory_plan)
    if memory_plan.budget.shared_with:
        notes.append(f"It is the same model as {memory_plan.budget.shared_with}, so the two share that memory.")
    if not memory_plan.fits:
        notes.append(f"Warning: serving it here may run out of memory. {explain_shortfall(memory_plan)}.")
    if memory_plan.on_gpu and not _reload_fits(memory_plan, repository, name):
        notes.append(
            "A reload to other graphs can't hold the old beside the new; "
            f"run `ops deploy unload --name {name}` before one."
        )
    return notes + _host_warnings(memory_plan, repository)


def _reload_fits(memory_plan: MemoryPlan, repository: Path, name: str) -> bool:
    """Tells whether the GPU can hold the old pipeline beside the new one. With no old one, it counts the new twice."""
    replaced = (each.gpu_bytes for each in exported_pipelines(repository, name) if each.name == name)
    old_bytes = next(replaced, memory_plan.gpu_bytes)
    return old_bytes + memory_plan.gpu_bytes + sum(memory_plan.budget.others.values()) <= memory_plan.budget.total


def _host_warnings(memory_plan: MemoryPlan, repository: Path) -> list[str]:
    """Warns if this machine has too little memory or disk for the export itself."""
    warnings = []
    needed = export_host_bytes(memory_plan.sizes, memory_plan.setup, memory_plan.on_gpu)
    usable = cgroups.usable_memory()
    if needed > usable:
        warnings.append(
            f"Warning: the export may take {gigabytes(needed)} of memory, and there are {gigabytes(usable)}."
        )
    existing_folder = next(folder for folder in (repository, *repository.absolute().parents) if folder.exists())
    files = disk_bytes(memory_plan.sizes, memory_plan.setup, memory_plan.on_gpu)
    free = shutil.disk_usage(existing_folder).free
    if files > free:
        warnings.append(f"Warning: its files take {gigabytes(files)}, and the disk has {gigabytes(free)} free.")
    return warnings


def _export_budget(name: str, settings: ExportSettings, pipelines: list[Manifest], is_dry_run: bool) -> MemoryBudget:
    """Returns the memory to plan for: the host's, the flag's, a default for `--defer-build`, or this GPU's."""
    target, stated = settings.target, settings.gpu_bytes
    if not target.on_gpu:
        return budget_of(cgroups.usable_memory(), "this machine's memory", name, pipelines, on_gpu=False)
    if stated and (settings.defer_build or is_dry_run):
        return budget_of(stated, "--gpu-memory", name, pipelines, on_gpu=True)
    if settings.defer_build:
        return budget_of(DEFERRED_BYTES, "the default for --defer-build", name, pipelines, on_gpu=True)
    total, free = target.gpu_memory()
    if stated:
        origin = "--gpu-memory" if stated <= total else "all of this GPU"
        return budget_of(min(stated, total), origin, name, pipelines, on_gpu=True)
    return card_budget(total, free, name, pipelines)


def _as_exported(memory: MemoryRecord) -> MemoryBudget:
    """Rebuilds the budget that the export was planned for."""
    taken = int(memory.budget_bytes * (1 - MARGIN)) - memory.room_bytes
    others = {"other pipelines": taken} if taken else {}
    return MemoryBudget(memory.budget_bytes, "as in the export", others)
