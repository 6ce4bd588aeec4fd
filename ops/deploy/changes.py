"""`ops deploy reload`, `unload`, `rollback` and `remove`: change which pipelines are served, and their versions."""

import os
from pathlib import Path

import click

from ...client.errors import SdtritonError
from ...deployment.requirements import require_linux
from ...supervisor import control_socket
from ..options import name_option, parse_name, print_progress, repository_option


@click.command()
@repository_option
@click.option("--name", type=parse_name, metavar="NAME", help="One pipeline. By default, all that are new or changed.")
def reload(repository: Path, name: str | None) -> None:
    """Bring a new export into the running server, with no request lost."""
    require_linux()
    control_socket.send_command(repository, "reload", name, print_progress)


@click.command()
@repository_option
@name_option
def unload(repository: Path, name: str) -> None:
    """Take a pipeline out of the running server, once its requests have ended."""
    require_linux()
    control_socket.send_command(repository, "unload", name, print_progress)


@click.command()
@repository_option
@name_option
@click.option("--to", "number", type=click.IntRange(1), metavar="VERSION", help="Any kept version, even a later one.")
def rollback(repository: Path, name: str, number: int | None) -> None:
    """Go back to the export before this one, on disk and in a running server, with no request lost."""
    require_linux()
    from ...model_repository.rollback import roll_back, versions_in_use

    _require_writable(repository)
    current, left = roll_back(repository, name, number)
    summary = f"{name} is now version {current.number} ({current.manifest.source})"
    if left:
        summary += f". Version {left} is kept, and `--to {left}` returns to it"
    click.echo(summary)
    try:
        control_socket.send_to_any(repository, "follow", name, print_progress)
    except SdtritonError as error:
        raise SdtritonError(f"The repository was rolled back, but not the server: {error}") from error
    if others := set(versions_in_use(repository, name)) - {current.number}:
        raise SdtritonError(
            f"The repository was rolled back, but a server that this command can't reach is on version {max(others)}.\n"
            f"Run `ops deploy reload` as its user, or `{control_socket.IN_CONTAINER} reload`."
        )


@click.command()
@repository_option
@click.option("--name", type=parse_name, metavar="NAME", required=True, help="The pipeline's name.")
def remove(repository: Path, name: str) -> None:
    """Delete a pipeline, with its kept versions and its LoRAs. A running server unloads it first."""
    require_linux()
    from ...model_repository.rollback import remove_pipeline, require_pipeline

    _require_writable(repository)
    require_pipeline(repository, name)
    control_socket.send_to_any(repository, "release", name, print_progress)
    remove_pipeline(repository, name)
    click.echo(f"Removed {name} from {repository}")


def _require_writable(repository: Path) -> None:
    if repository.is_dir() and not os.access(repository, os.W_OK):
        raise SdtritonError(
            f"{repository} is read-only here; run this as its owner, and on the host if a container has it mounted"
        )
