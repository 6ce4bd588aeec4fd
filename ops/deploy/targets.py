from pathlib import Path

import click

from ...model_repository.repository import open_repository


def target_of_repository(repository: Path, wanted: str) -> str:
    """The hardware that it needs. `wanted` is --target."""
    exported = {manifest.target for manifest in open_repository(repository)}
    target = min(exported - {"cpu"}, default="cpu")
    if wanted not in ("auto", target):
        raise click.UsageError(f"{repository} was exported for {target}; --target {wanted} needs a --model to export")
    return target
