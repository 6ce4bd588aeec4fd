"""Checks whether a repository can be served here. It calls the checks of `ops serve`, so the two can't disagree."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from ...client.errors import FixableError
from ...model_repository.repository import open_repository
from ...pipeline.spec.manifest import Manifest
from ...supervisor.placement import place_on_target
from ...supervisor.shared_memory import check_shared_memory
from .check_result import CheckResult


def check_serving(repository: Path | None) -> Iterator[CheckResult]:
    """Checks each of the repository's pipelines, and then whether /dev/shm is large enough for them."""
    manifests = []
    if repository:
        try:
            manifests = open_repository(repository)
        except FixableError as error:
            yield CheckResult.from_error("Repository", "problem", error)
        for manifest in manifests:
            yield _check_pipeline(manifest, repository)
    yield _check_shared_memory(manifests)


def _check_pipeline(manifest: Manifest, repository: Path) -> CheckResult:
    subject = f"Pipeline {manifest.name}"
    try:
        placement = place_on_target(manifest, repository)
    except FixableError as error:
        return CheckResult.from_error(subject, "problem", error)
    return CheckResult(subject, "ok", f"{manifest.source} ({manifest.precision}), run by {placement.description}")


def _check_shared_memory(manifests: list[Manifest]) -> CheckResult:
    try:
        warning = check_shared_memory(manifests)
    except FixableError as error:
        return CheckResult.from_error("/dev/shm", "problem", error)
    if warning:
        return CheckResult.from_error("/dev/shm", "warning", warning)
    return CheckResult("/dev/shm", "ok", f"{shutil.disk_usage('/dev/shm').free / 1e9:.1f} GB free")
