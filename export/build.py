"""Finishes an exported pipeline on the machine that will serve it. The source model is not needed."""

from dataclasses import replace
from pathlib import Path

from ..client.reporting import Report
from ..model_repository.manifest_file import read_manifest, write_manifest
from ..model_repository.repository import changing_pipeline
from ..pipeline.spec.manifest import PLAN_FILE, Manifest
from .errors import ExportError, as_build_error
from .memory.memory_plan import MemoryPlan
from .memory.planning import plan_build
from .memory.summary import describe_memory_plan, explain_choices, explain_shortfall, gigabytes
from .output.staging import open_staging
from .output.triton_models import write_models
from .target import target_of


def build_pipeline(repository: Path, name: str, report: Report, retry: bool = False) -> Manifest:
    """Builds one pipeline's engines for this GPU. With `retry`, builds that failed here before are tried again."""
    # A build finishes an export. Were it a version of its own, a rollback would go to one that has no engines.
    changing = changing_pipeline(repository, name, without=(PLAN_FILE.name,), keeps_number=True)
    with as_build_error(repository, name), open_staging(changing, repository, name, report) as staging:
        manifest = read_manifest(repository, name)
        staging.retries_failed_builds = retry
        target = target_of(manifest)
        memory_plan = plan_build(manifest, repository, staging.exported)
        if memory_plan:
            _check_gpu_is_large_enough(manifest, memory_plan, report)
        manifest = target.build(replace(manifest, plans={}), memory_plan, staging, report)
        write_models(staging.folder, manifest, target)
        write_manifest(manifest, staging.folder)
    return manifest


def _check_gpu_is_large_enough(manifest: Manifest, memory_plan: MemoryPlan, report: Report) -> None:
    """Raises ExportError if the pipeline can't fit this GPU, and reports if its memory plan had to shrink to fit."""
    if memory_plan.fits and manifest.gpu_bytes <= memory_plan.budget.available_bytes:
        return
    problem = f"{manifest.name} was planned to take {gigabytes(manifest.gpu_bytes)}, which is too much for this GPU"
    if not memory_plan.fits:
        raise ExportError(f"{problem}, so run `ops export` again. {explain_shortfall(memory_plan)}")
    for line in (f"{problem}, so the plan changes.", *describe_memory_plan(memory_plan), *explain_choices(memory_plan)):
        report(line)
