"""Chooses the devices that each pipeline runs on here."""

from pathlib import Path

from ...export.target import HardwareError, Placement, Report, describe_engines, target_of
from ...pipeline.engines import ENGINE_TITLES, ONNXRUNTIME, TENSORRT
from ...pipeline.spec.manifest import Manifest


def place(manifest: Manifest, repository: Path, allow_cpu: bool, warn: Report) -> Placement:
    try:
        return target_of(manifest).place(manifest, repository)
    except HardwareError as error:
        if not allow_cpu or manifest.target == "cpu":
            raise
        warn(f"Warning: {manifest.name} runs on the CPU, many times slower. {str(error).rpartition('; ')[0]}.")
        engines = describe_engines(manifest).replace(ENGINE_TITLES[TENSORRT], ENGINE_TITLES[ONNXRUNTIME])
        return Placement(("cpu",), f"{engines} on the CPU")
