"""The folder that a pipeline is assembled in, before it replaces the one in the repository.

It reuses any graph, weights or TensorRT plan that the repository holds intact: those of any pipeline's current or
kept versions, and those that an export finished before it failed or was stopped.
"""

import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from ...client.reporting import Report
from ...model_repository.repository import FINISHED_FOLDER, exported_pipelines, link_or_copy
from ...model_repository.stored_versions import StoredVersion, every_kept_version
from ...pipeline.spec.manifest import GRAPH_FOLDER, PLAN_FILE, GraphRecord, PlanRecord, WeightsRecord, model_name
from ..checksums import sha256_of
from .finished_work import FinishedWork


class Staging:
    """A staging folder, and what can be reused in it. Whoever makes one must hold the repository's lock.

    Each `reuse_` method links matching files into the folder and returns their record, or returns None. Each `keep_`
    method saves finished work for the next attempt, in case this one fails.
    """

    def __init__(self, folder: Path, repository: Path, name: str) -> None:
        self.folder, self.repository, self._name = folder, repository, name
        # The manifests of the pipelines that the repository already holds.
        self.exported = exported_pipelines(repository, name)
        self._versions = [StoredVersion(each, repository) for each in self.exported] + every_kept_version(repository)
        self.retries_failed_builds = False
        self.finished = FinishedWork(repository, name)

    def model_folder(self, graph: str) -> Path:
        return self.folder / model_name(self._name, graph)

    def reuse_graph(self, graph: str, fingerprint: str) -> GraphRecord | None:
        candidates = [
            (each.graphs.get(graph), root / model_name(each.name, graph) / GRAPH_FOLDER)
            for each, root in self._versions
        ]
        candidates += self.finished.find(f"graph-{graph}", GraphRecord)
        return _reuse_folder(candidates, fingerprint, self.model_folder(graph) / GRAPH_FOLDER)

    def reuse_weights(self, component: str, fingerprint: str, folder: Path) -> WeightsRecord | None:
        candidates = [
            (each.weights.get(component), each.weights_folder(root, component)) for each, root in self._versions
        ]
        return _reuse_folder(
            [*candidates, *self.finished.find(f"weights-{component}", WeightsRecord)], fingerprint, folder
        )

    def reuse_preview_decoder(self, fingerprint: str, folder: Path) -> WeightsRecord | None:
        candidates = [(each.preview_decoder, each.preview_decoder_file(root).parent) for each, root in self._versions]
        return _reuse_folder(candidates, fingerprint, folder)

    def reuse_plan(self, graph: str, fingerprint: str, built_by: tuple[str, str] | None) -> PlanRecord | None:
        """Reuses a TensorRT plan. `built_by` is the TensorRT version and the kind of GPU, if they are known."""
        candidates = [
            (each.plans.get(graph), root / model_name(each.name, graph) / PLAN_FILE) for each, root in self._versions
        ]
        candidates += [
            (plan, files / PLAN_FILE.name) for plan, files in self.finished.find(f"plan-{graph}", PlanRecord)
        ]
        for plan, path in candidates:
            if not plan or plan.fingerprint != fingerprint or built_by not in (None, (plan.tensorrt, plan.gpu)):
                continue
            if path.is_file() and sha256_of(path) == plan.sha256:
                link_or_copy(path, self.model_folder(graph) / PLAN_FILE)
                return plan
        return None

    def failed_build(self, graph: str, attempt: str) -> GraphRecord | None:
        """Returns the graph's record if this same build has failed before. `attempt` is the checksum of the build."""
        if self.retries_failed_builds:
            return None
        records = [each.graphs.get(graph) for each, _ in self._versions]
        records += [record for record, _ in self.finished.find(f"failure-{graph}", GraphRecord)]
        return next((record for record in records if record and record.failed_build == attempt), None)

    def keep_graph(self, graph: str, record: GraphRecord) -> None:
        self.finished.keep(f"graph-{graph}", record, list((self.model_folder(graph) / GRAPH_FOLDER).glob("*")))

    def keep_weights(self, component: str, record: WeightsRecord, folder: Path) -> None:
        self.finished.keep(f"weights-{component}", record, list(folder.iterdir()))

    def keep_plan(self, graph: str, record: PlanRecord) -> None:
        self.finished.keep(f"plan-{graph}", record, [self.model_folder(graph) / PLAN_FILE])

    def keep_failure(self, graph: str, record: GraphRecord) -> None:
        self.finished.keep(f"failure-{graph}", record, [])


@contextmanager
def open_staging(
    replacing: AbstractContextManager[Path], repository: Path, name: str, report: Report
) -> Iterator[Staging]:
    """Opens a staging folder. `replacing` is repository.py's `replacing_pipeline` or `changing_pipeline`."""
    with replacing as folder:
        staging = Staging(folder, repository, name)
        try:
            yield staging
        except BaseException:
            if staging.finished.exists():
                kept_in = repository / FINISHED_FOLDER
                report(f"What is finished is kept in {kept_in}. The same command goes on from there.")
            raise
    staging.finished.delete()


def describe_files(folder: Path) -> dict[str, dict[str, Any]]:
    """Returns the size and checksum of each file in the folder, as the manifest records them."""
    return {path.name: {"size": path.stat().st_size, "sha256": sha256_of(path)} for path in sorted(folder.glob("*"))}


def _reuse_folder(candidates: list[tuple[Any, Path]], fingerprint: str, destination: Path) -> Any:
    """Links in the first candidate that has this fingerprint and whose files are intact, and returns its record."""
    for record, folder in candidates:
        if record and record.fingerprint == fingerprint and describe_files(folder) == record.files:
            if record.files:
                shutil.copytree(folder, destination, copy_function=link_or_copy)
            return record
    return None
