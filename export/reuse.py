"""Takes over the graphs and plans that a repository already holds intact, under any name."""

import hashlib
import shutil
from pathlib import Path
from typing import Any

from ..pipeline.engines import TENSORRT
from ..pipeline.spec.manifest import (
    GRAPH_FOLDER,
    PLAN_FILE,
    GraphRecord,
    Manifest,
    NewerFormatError,
    PlanRecord,
    RepositoryError,
    model_name,
)
from .repository import link_or_copy, pipeline_names
from .sources.source import sha256_of

# Raise it when a change in gpu/builder.py should rebuild users' plans.
_PLAN_RECIPE_VERSION = 1


def exported_pipelines(repository: Path, replaced: str) -> list[Manifest]:
    """The one that is being replaced comes first."""
    manifests = []
    for name in sorted(pipeline_names(repository), key=lambda name: name != replaced):
        try:
            manifests.append(Manifest.read(repository, name))
        except RepositoryError as error:
            # Export is the cure for a damaged pipeline, but must not overwrite what it is too old to read.
            if name == replaced and isinstance(error, NewerFormatError):
                raise
    return manifests


def reuse_graph(
    graph: str, fingerprint: str, repository: Path, exported: list[Manifest], model_folder: Path
) -> GraphRecord | None:
    for manifest in exported:
        record, folder = manifest.graphs.get(graph), repository / model_name(manifest.name, graph) / GRAPH_FOLDER
        if record and record.fingerprint == fingerprint and describe_files(folder) == record.files:
            shutil.copytree(folder, model_folder / GRAPH_FOLDER, copy_function=link_or_copy)
            return record
    return None


def reuse_plans(manifest: Manifest, repository: Path, exported: list[Manifest], staging: Path) -> dict[str, PlanRecord]:
    """Those built from the same graphs and profiles, on whatever GPU. The build judges whether they suit this one."""
    if manifest.engine != TENSORRT:
        return {}
    plans = {}
    for graph in manifest.graphs:
        fingerprint = plan_fingerprint(graph, manifest)
        for other in exported:
            plan, path = other.plans.get(graph), repository / model_name(other.name, graph) / PLAN_FILE
            if plan and plan.fingerprint == fingerprint and path.is_file() and sha256_of(path) == plan.sha256:
                link_or_copy(path, staging / model_name(manifest.name, graph) / PLAN_FILE)
                plans[graph] = plan
                break
    return plans


def plan_fingerprint(graph: str, manifest: Manifest) -> str:
    bounds = [[list(shape) for shape in profile.shapes] for profile in manifest.profiles[graph]]
    return hashlib.sha256(f"{_PLAN_RECIPE_VERSION} {manifest.graphs[graph].fingerprint} {bounds}".encode()).hexdigest()


def describe_files(folder: Path) -> dict[str, dict[str, Any]]:
    return {path.name: {"size": path.stat().st_size, "sha256": sha256_of(path)} for path in sorted(folder.glob("*"))}
