"""Stores a pipeline's PyTorch weights, for the PyTorch engine."""

import shutil
from pathlib import Path

from ..pipeline.spec.manifest import Manifest, WeightsRecord
from .graphs import load_component
from .repository import link_or_copy
from .reuse import describe_files
from .sources.source import Source


def store_weights(
    component: str, precision: str, fingerprint: str, source: Source, manifest: Manifest, staging: Path
) -> WeightsRecord:
    model, folder = load_component(component, source), manifest.weights_folder(staging, component)
    # It would hold the source's path.
    if hasattr(model, "register_to_config"):
        model.register_to_config(_name_or_path="")
    (model.half() if precision == "fp16" else model).save_pretrained(folder)
    return WeightsRecord(fingerprint, precision, describe_files(folder))


def reuse_weights(
    component: str, fingerprint: str, repository: Path, exported: list[Manifest], folder: Path
) -> WeightsRecord | None:
    for manifest in exported:
        record, stored = manifest.weights.get(component), manifest.weights_folder(repository, component)
        if record and record.fingerprint == fingerprint and describe_files(stored) == record.files:
            shutil.copytree(stored, folder, copy_function=link_or_copy)
            return record
    return None
