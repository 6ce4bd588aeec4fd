"""The folder that a pipeline is made in. It takes over whatever the repository already holds intact.

That is any pipeline's graphs, weights and plans, and those that an export finished before it failed or was stopped.
The latter are kept as links in a hidden folder, each beside its record, until an export of that name succeeds.
"""

import json
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from ...client.reporting import Report
from ...model_repository.repository import exported_pipelines, link_or_copy
from ...pipeline.spec.manifest import GRAPH_FOLDER, PLAN_FILE, GraphRecord, PlanRecord, WeightsRecord, model_name
from ..checksums import sha256_of

_FINISHED = ".finished"
_RECORD_FILE, _FILES = "record.json", "files"

Record = TypeVar("Record", GraphRecord, WeightsRecord, PlanRecord)


class Staging:
    """Whoever makes one must hold the repository's lock."""

    def __init__(self, folder: Path, repository: Path, name: str) -> None:
        self.folder, self.repository, self._name = folder, repository, name
        self.exported = exported_pipelines(repository, name)
        self.retries_failed_builds = False
        self._finished = repository / _FINISHED / name

    @property
    def has_finished_work(self) -> bool:
        return self._finished.exists()

    def model_folder(self, graph: str) -> Path:
        return self.folder / model_name(self._name, graph)

    def reuse_graph(self, graph: str, fingerprint: str) -> GraphRecord | None:
        candidates = [
            (each.graphs.get(graph), self.repository / model_name(each.name, graph) / GRAPH_FOLDER)
            for each in self.exported
        ]
        candidates += self._kept(f"graph-{graph}", GraphRecord)
        return _reuse_folder(candidates, fingerprint, self.model_folder(graph) / GRAPH_FOLDER)

    def reuse_weights(self, component: str, fingerprint: str, folder: Path) -> WeightsRecord | None:
        candidates = [
            (each.weights.get(component), each.weights_folder(self.repository, component)) for each in self.exported
        ]
        return _reuse_folder([*candidates, *self._kept(f"weights-{component}", WeightsRecord)], fingerprint, folder)

    def reuse_plan(self, graph: str, fingerprint: str, built_by: tuple[str, str] | None) -> PlanRecord | None:
        """`built_by` is the TensorRT and the GPU, where they are known."""
        candidates = [
            (each.plans.get(graph), self.repository / model_name(each.name, graph) / PLAN_FILE)
            for each in self.exported
        ]
        candidates += [(plan, files / PLAN_FILE.name) for plan, files in self._kept(f"plan-{graph}", PlanRecord)]
        for plan, path in candidates:
            suits = plan and plan.fingerprint == fingerprint and built_by in (None, (plan.tensorrt, plan.gpu))
            if plan and suits and path.is_file() and sha256_of(path) == plan.sha256:
                link_or_copy(path, self.model_folder(graph) / PLAN_FILE)
                return plan
        return None

    def failed_build(self, graph: str, attempt: str) -> GraphRecord | None:
        """The graph's record from a build that failed at this same attempt."""
        if self.retries_failed_builds:
            return None
        records = [each.graphs.get(graph) for each in self.exported]
        records += [record for record, _ in self._kept(f"failure-{graph}", GraphRecord)]
        return next((record for record in records if record and record.failed_build == attempt), None)

    def keep_graph(self, graph: str, record: GraphRecord) -> None:
        self._keep(f"graph-{graph}", record, list((self.model_folder(graph) / GRAPH_FOLDER).glob("*")))

    def keep_weights(self, component: str, record: WeightsRecord, folder: Path) -> None:
        self._keep(f"weights-{component}", record, list(folder.iterdir()))

    def keep_plan(self, graph: str, record: PlanRecord) -> None:
        self._keep(f"plan-{graph}", record, [self.model_folder(graph) / PLAN_FILE])

    def keep_failure(self, graph: str, record: GraphRecord) -> None:
        self._keep(f"failure-{graph}", record, [])

    def forget_finished(self) -> None:
        """Once the pipeline has been committed."""
        shutil.rmtree(self._finished, ignore_errors=True)
        with suppress(OSError):
            self._finished.parent.rmdir()

    def _keep(self, slot: str, record: Record, files: list[Path]) -> None:
        """The record comes last, so a slot that was cut short has none."""
        folder = self._finished / slot
        shutil.rmtree(folder, ignore_errors=True)
        (folder / _FILES).mkdir(parents=True)
        for file in files:
            link_or_copy(file, folder / _FILES / file.name)
        (folder / _RECORD_FILE).write_text(json.dumps(asdict(record)), encoding="utf-8")

    def _kept(self, slot: str, kind: type[Record]) -> Iterator[tuple[Record, Path]]:
        for folder in sorted(self._finished.parent.glob(f"*/{slot}")):
            try:
                record = kind(**json.loads((folder / _RECORD_FILE).read_text(encoding="utf-8")))
            except (OSError, ValueError, TypeError):
                continue
            yield record, folder / _FILES


@contextmanager
def open_staging(
    replacing: AbstractContextManager[Path], repository: Path, name: str, report: Report
) -> Iterator[Staging]:
    """`replacing` is one of repository.py's two ways to replace a pipeline."""
    with replacing as folder:
        staging = Staging(folder, repository, name)
        try:
            yield staging
        except BaseException:
            if staging.has_finished_work:
                report(f"What is finished is kept in {repository / _FINISHED}. The same command goes on from there.")
            raise
    staging.forget_finished()


def describe_files(folder: Path) -> dict[str, dict[str, Any]]:
    return {path.name: {"size": path.stat().st_size, "sha256": sha256_of(path)} for path in sorted(folder.glob("*"))}


def _reuse_folder(candidates: list[tuple[Any, Path]], fingerprint: str, destination: Path) -> Any:
    """The first record that has this fingerprint, and whose files are intact."""
    for record, folder in candidates:
        if record and record.fingerprint == fingerprint and describe_files(folder) == record.files:
            if record.files:
                shutil.copytree(folder, destination, copy_function=link_or_copy)
            return record
    return None
