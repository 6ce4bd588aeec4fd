"""`ops deploy compose`: serves a repository with Docker Compose."""

import shlex
from collections.abc import Callable
from pathlib import Path

import click

from ...client.errors import SdtritonError
from ...deployment.compose.compose_file import ComposeOptions
from ...deployment.compose.deploy import deploy, describe_deployment
from ...deployment.compose.docker import find_compose
from ...deployment.requirements import require_linux
from ...export.target import choose_target
from ..options import print_progress, repository_option, target_option
from ..options.inputs import Command
from .targets import target_of_repository


def _port_option(protocol: str, default: int) -> Callable[[Command], Command]:
    ports = click.IntRange(1, 65535)
    return click.option(
        f"--{protocol}-port",
        type=ports,
        metavar="PORT",
        default=default,
        show_default=True,
        help="Listens on loopback.",
    )


@click.command()
@repository_option
@click.option("--model", metavar="M", help="First export this model into the repository, as `sd`, inside the image.")
@target_option
@_port_option("api", 8080)
@_port_option("http", 8000)
@_port_option("grpc", 8001)
@_port_option("metrics", 8002)
@click.option("--monitoring", is_flag=True, help="Run Prometheus and Grafana too, with the dashboard on port 3000.")
@click.option("--dry-run", is_flag=True, help="Print the compose file and the commands, and change nothing.")
def compose(
    repository: Path,
    model: str | None,
    target: str,
    api_port: int,
    http_port: int,
    grpc_port: int,
    metrics_port: int,
    monitoring: bool,
    dry_run: bool,
) -> None:
    """Serve a repository from NVIDIA's Triton image, with Docker Compose."""
    require_linux()
    target = choose_target(target, print_progress).name if model else target_of_repository(repository, target)
    ports = {"api": api_port, "http": http_port, "grpc": grpc_port, "metrics": metrics_port}
    options = ComposeOptions(repository, target, model, ports, monitoring)
    if dry_run:
        click.echo(describe_deployment(options), nl=False)
        return
    compose_command = find_compose()
    _require_hardware(target)
    deploy(options, compose_command, print_progress)
    click.echo(
        f"Ready at http://127.0.0.1:{api_port}, with Triton at http://127.0.0.1:{http_port} "
        f"and grpc://127.0.0.1:{grpc_port}.\n"
        f"Stop it with: {shlex.join(compose_command)} --project-name sdtriton down"
    )


def _require_hardware(target: str) -> None:
    if target == "cpu":
        return
    detection = choose_target(target, print_progress).detect()
    if not detection.present:
        raise SdtritonError(f"The {target} target can't run here, since {detection.reason}; export with --target cpu")
