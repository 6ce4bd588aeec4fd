"""Runs all of the doctor's checks, in the order in which they are shown."""

from collections.abc import Iterator
from pathlib import Path

from ...hardware import gpus
from . import hardware, serving, software
from .check_result import CheckResult


def run_checks(repository: Path | None) -> Iterator[CheckResult]:
    """Checks the machine and its software, and whether the repository's pipelines can run here."""
    detected = gpus.find_gpus()
    has_gpu = bool(detected.devices)
    yield hardware.check_cpu()
    yield hardware.check_memory()
    yield from hardware.check_gpus(detected)
    if detected.cuda_version:
        yield hardware.check_driver(detected.cuda_version)
    yield software.check_python()
    yield software.check_pytorch(has_gpu)
    yield software.check_onnx_runtime(has_gpu)
    yield software.check_tensorrt(has_gpu)
    yield software.check_triton()
    yield software.check_docker(has_gpu)
    yield from serving.check_serving(repository)
