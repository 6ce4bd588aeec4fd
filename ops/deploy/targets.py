"""Checks `--target` against the repository that is being deployed."""

from pathlib import Path

import click

from ...model_repository.repository import open_repository


def target_of_repository(repository: Path, target_flag: str) -> str:
    """Returns the hardware that the repository needs: a GPU's if any of its pipelines does, and otherwise `cpu`."""
    exported = {manifest.target for manifest in open_repository(repository)}
    target = min(exported - {"cpu"}, default="cpu")
    if target_flag not in ("auto", target):
        raise click.UsageError(
            f"{repository} was exported for {target}; --target {target_flag} needs a --model to export"
        )
    return target
