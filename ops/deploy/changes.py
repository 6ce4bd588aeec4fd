"""`ops deploy reload` and `ops deploy unload`: change which pipelines a running server serves."""

from pathlib import Path

import click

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
