"""Reads and writes `served-from.json`, which records what `ops serve --model` exported a pipeline from.

A pipeline that has this file was made with no other flags, so it is safe to export again. The file lies beside the
manifest, and disappears when `ops export` replaces the pipeline.
"""

import json
from pathlib import Path

from ...model_repository.manifest_schema import StoredModel

_ORIGIN_FILE = "served-from.json"


class StoredOrigin(StoredModel):
    """The keys of the file. Users have these files, so the names must not change."""

    # The checksum of a model on this disk, where two models can have one name. It is None for any other model.
    digest: str | None
    # Each flag's value, as the user typed it.
    flags: dict[str, str]


def read_origin(repository: Path, name: str) -> StoredOrigin | None:
    """Returns the pipeline's origin, or None if the file is missing or damaged."""
    try:
        return StoredOrigin.model_validate_json((repository / name / _ORIGIN_FILE).read_bytes())
    except (OSError, ValueError):
        return None


def write_origin(origin: StoredOrigin, repository: Path, name: str) -> None:
    (repository / name / _ORIGIN_FILE).write_text(json.dumps(origin.model_dump()), encoding="utf-8")
