"""Keeps what an export has finished, so that one that fails or is stopped can go on from there.

Each finished graph, set of weights or TensorRT plan has a slot in a hidden folder of the repository. A slot holds links
to the files and a `record.json`, in the manifest's schema. The slots stay until an export of that name succeeds.
"""

import json
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TypeVar

from ...model_repository.manifest_schema import StoredGraph, StoredModel, StoredPlan, StoredWeights
from ...model_repository.repository import FINISHED_FOLDER, link_or_copy
from ...pipeline.spec.manifest import GraphRecord, PlanRecord, WeightsRecord

_RECORD_FILE = "record.json"
_FILES_FOLDER = "files"
_SCHEMAS: dict[type, type[StoredModel]] = {
    GraphRecord: StoredGraph,
    WeightsRecord: StoredWeights,
    PlanRecord: StoredPlan,
}

Record = TypeVar("Record", GraphRecord, WeightsRecord, PlanRecord)


class FinishedWork:
    """The slots of one pipeline's export. It can also find those of other pipelines."""

    def __init__(self, repository: Path, name: str) -> None:
        self._folder = repository / FINISHED_FOLDER / name

    def exists(self) -> bool:
        return self._folder.exists()

    def keep(self, slot: str, record: Record, files: list[Path]) -> None:
        """Fills a slot. The record is written last, so a slot that was cut short has none."""
        folder = self._folder / slot
        shutil.rmtree(folder, ignore_errors=True)
        (folder / _FILES_FOLDER).mkdir(parents=True)
        for file in files:
            link_or_copy(file, folder / _FILES_FOLDER / file.name)
        stored = _SCHEMAS[type(record)].model_validate(asdict(record))
        (folder / _RECORD_FILE).write_text(json.dumps(stored.model_dump()), encoding="utf-8")

    def find(self, slot: str, kind: type[Record]) -> Iterator[tuple[Record, Path]]:
        """Yields the record and the folder of files in this slot, for every pipeline. Damaged slots are skipped."""
        for folder in sorted(self._folder.parent.glob(f"*/{slot}")):
            try:
                stored = _SCHEMAS[kind].model_validate(json.loads((folder / _RECORD_FILE).read_text(encoding="utf-8")))
            except (OSError, ValueError):
                continue
            yield kind(**stored.model_dump()), folder / _FILES_FOLDER

    def delete(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        # This fails while another pipeline still has slots.
        with suppress(OSError):
            self._folder.parent.rmdir()
