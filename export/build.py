"""`ops build`: finishes an exported pipeline on the machine that will serve it, without its source model."""

import shutil
from dataclasses import replace
from pathlib import Path

from ..runtime.manifest import MANIFEST_FILE, PLAN_FILE, Manifest, model_names
from .errors import explaining_build
from .repository import replacing_pipeline
from .reuse import exported_pipelines, link_or_copy, reuse_plans
from .target import Report, target_of


def build_pipeline(repository: Path, name: str, report: Report) -> Manifest:
    with explaining_build(repository, name), replacing_pipeline(repository, name) as staging:
        manifest = Manifest.read(repository, name)
        # These two are written anew, and a write through a link would change the old pipeline.
        rewritten = shutil.ignore_patterns(MANIFEST_FILE, PLAN_FILE.name)
        for model in model_names(name):
            shutil.copytree(repository / model, staging / model, ignore=rewritten, copy_function=link_or_copy)
        plans = reuse_plans(manifest, repository, exported_pipelines(repository, name), staging)
        manifest = target_of(manifest).build(replace(manifest, plans=plans), staging, repository, report)
        manifest.write(staging)
    return manifest
