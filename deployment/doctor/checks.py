"""The examination. A repository meets the very checks that `ops serve` makes, so the two can't disagree."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from ...client.fixable_error import FixableError
from ...hardware import gpus
from ...model_repository.repository import open_repository
from ...pipeline.spec.manifest import Manifest
from ...supervisor.installation import Triton, find_triton
from ...supervisor.placement import place_on_target
from ...supervisor.shared_memory import check_shared_memory
from . import hardware, software
from .check_result import Finding


def examine(repository: Path | None) -> Iterator[Finding]:
    found = gpus.find_gpus()
    has_gpu = bool(found.devices)
    yield hardware.check_cpu()
    yield hardware.check_memory()
    yield from hardware.check_gpus(found)
    yield software.check_python()
    yield software.check_pytorch(has_gpu)
    yield software.check_onnx_runtime(has_gpu)
    yield software.check_tensorrt(has_gpu)
    try:
        yield _describe_triton(find_triton())
    except FixableError as error:
        yield Finding.from_error("Triton", "problem", error)
    yield software.check_docker(has_gpu)
    manifests = []
    if repository:
        try:
            manifests = open_repository(repository)
        except FixableError as error:
            yield Finding.from_error("Repository", "problem", error)
        for manifest in manifests:
            yield _check_pipeline(manifest, repository)
    yield _check_shared_memory(manifests)


def _describe_triton(triton: Triton) -> Finding:
    backends = ", ".join(triton.backends)
    found = f"{triton.description}, with the backends: {backends}"
    if triton.note:
        return Finding("Triton", "warning", f"{found}. {triton.note}", "install sdtriton under that Triton's Python")
    return Finding("Triton", "ok", found)


def _check_pipeline(manifest: Manifest, repository: Path) -> Finding:
    subject = f"Pipeline {manifest.name}"
    try:
        placement = place_on_target(manifest, repository)
    except FixableError as error:
        return Finding.from_error(subject, "problem", error)
    return Finding(subject, "ok", f"{manifest.source} ({manifest.precision}), run by {placement.description}")


def _check_shared_memory(manifests: list[Manifest]) -> Finding:
    try:
        warning = check_shared_memory(manifests)
    except FixableError as error:
        return Finding.from_error("/dev/shm", "problem", error)
    if warning:
        return Finding.from_error("/dev/shm", "warning", warning)
    return Finding("/dev/shm", "ok", f"{shutil.disk_usage('/dev/shm').free / 1e9:.1f} GB free")
