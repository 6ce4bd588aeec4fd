"""`ops build`: finishes an exported pipeline on the machine that will serve it, without its source model."""

from dataclasses import replace
from pathlib import Path

from ..pipeline.spec.manifest import PLAN_FILE, Manifest
from .errors import explaining_build
from .repository import changing_pipeline
from .reuse import exported_pipelines, reuse_plans
from .target import Report, target_of


def build_pipeline(repository: Path, name: str, report: Report) -> Manifest:
    with explaining_build(repository, name), changing_pipeline(repository, name, without=(PLAN_FILE.name,)) as staging:
        manifest = Manifest.read(repository, name)
        plans = reuse_plans(manifest, repository, exported_pipelines(repository, name), staging)
        manifest = target_of(manifest).build(replace(manifest, plans=plans), staging, repository, report)
        manifest.write(staging)
    return manifest
