"""Builds the chart's values from what the user asked for. The chart's values.yaml explains each."""

import hashlib
import os
import re
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from ...model_repository.repository import open_repository

ChartValues = dict[str, Any]


def values_for_upload(repository: Path, target: str) -> ChartValues:
    """Returns the values that make the export job wait for this repository to be uploaded."""
    names = [manifest.name for manifest in open_repository(repository)]
    return {
        "target": target,
        "export": {"upload": _fingerprint(repository, names)},
        "autoscaling": {"pipelines": names if len(names) > 1 else []},
    }


def values_for_export(model: str, target: str) -> ChartValues:
    """Returns the values that make the export job download and export a model in the cluster."""
    values: ChartValues = {"export": {"model": model, "upload": ""}, "autoscaling": {"pipelines": []}}
    # `auto` leaves the target to the chart, since this machine's hardware says nothing about the cluster's.
    if target != "auto":
        values["target"] = target
    return values


def values_for_replicas(triton_replicas: int | None, set_flags: tuple[str, ...]) -> ChartValues:
    """Returns the values for the replica counts that `--replicas` or `--set` asks for in this run.

    Each gets a timestamp, so that it overrides `kubectl scale` even if the same count was asked for before.
    """
    now = datetime.now(timezone.utc).isoformat()
    components = re.findall(r"(?:^|,)(triton|gateway)\.replicas=", ",".join(set_flags))
    values: ChartValues = {component: {"replicasSetAt": now} for component in components}
    if triton_replicas:
        values["triton"] = {"replicasSetAt": now, "replicas": triton_replicas}
    return values


def with_secrets(values: ChartValues, api_key: str | None) -> ChartValues:
    """Returns a copy with the API key, and with the user's Hugging Face token if the cluster downloads a model."""
    values = dict(values)
    if api_key:
        values["apiKey"] = {"value": api_key}
    token = os.environ.get("HF_TOKEN")
    if token and "model" in values["export"]:
        values["export"] = {**values["export"], "hfToken": token}
    return values


def _fingerprint(repository: Path, names: list[str]) -> str:
    """Hashes the pipelines' LoRAs and manifests. A manifest holds its graphs' checksums, defaults and version."""
    from ...model_repository.manifest_file import MANIFEST_FILE
    from ...pipeline.loras.files import LoraFolder, StoredLora

    checksum = hashlib.sha256()
    for name in names:
        checksum.update((repository / name / MANIFEST_FILE).read_bytes())
        folder = LoraFolder(repository, name)
        for lora in folder.names():
            checksum.update(f"{lora} {StoredLora(folder.file_of(lora)).digest}".encode())
    return checksum.hexdigest()
