"""`ops deploy compose`."""

import os
import shlex
import subprocess
from collections.abc import Callable
from pathlib import Path

import click

from ...client.errors import SdtritonError
from ...deployment.compose.docker import find_compose
from ...deployment.compose.image import context_folder, write_context
from ...deployment.requirements import require_linux
from ...export.target import choose_target
from ..options import repository_option, target_option, tell
from .targets import target_of_repository

_IMAGE_USER = 1000
# One at a time, so that a long export shows its progress, and a failed one leaves the old server running.
_STEPS = (
    ["build", "export"],
    ["run", "--rm", "--no-TTY", "export"],
    ["up", "--detach", "--wait", "--no-deps", "--force-recreate", "triton"],
)
_LOG_STEP = ["logs", "--tail=20", "triton"]
_MONITORING_STEP = ["up", "--detach", "--no-deps", "--force-recreate", "prometheus", "grafana"]


def _port_option(protocol: str, default: int) -> Callable[[Callable[..., None]], Callable[..., None]]:
    ports = click.IntRange(1, 65535)
    return click.option(
        f"--{protocol}-port", type=ports, metavar="PORT", default=default, show_default=True, help="On loopback."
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
    from ...deployment.compose.compose_file import render

    target = choose_target(target, tell).name if model else target_of_repository(repository, target)
    context = context_folder()
    ports = {"api": api_port, "http": http_port, "grpc": grpc_port, "metrics": metrics_port}
    text = render(repository, target, model, ports, context, monitoring)
    # Beside the context and not in it, so that a change of ports rebuilds nothing.
    compose_file = context.with_name("docker-compose.yml")
    steps = [*_STEPS, _MONITORING_STEP] if monitoring else _STEPS
    if dry_run:
        for step in steps:
            click.echo(f"# {shlex.join(['docker', 'compose', '--file', compose_file.name, *step])}")
        click.echo(text, nl=False)
        return
    command = find_compose()
    if target != "cpu":
        present, finding = choose_target(target, tell).detect()
        if not present:
            raise SdtritonError(f"The {target} target can't run here, since {finding}; export with --target cpu")
    _make_writable(repository)
    write_context(context)
    compose_file.write_text(text, encoding="utf-8")
    for step in steps:
        shown = shlex.join([*command, *step])
        tell(shown)
        if subprocess.run([*command, "--file", compose_file, *step], stdin=subprocess.DEVNULL).returncode:
            if step[-1] == "triton":
                # Compose says only that it is not healthy. The reason is in its log.
                subprocess.run([*command, "--file", compose_file, *_LOG_STEP], stdin=subprocess.DEVNULL)
            raise SdtritonError(f"`{shown}` failed, as it says above; `ops doctor` may know why")
    click.echo(
        f"Ready at http://127.0.0.1:{api_port}, with Triton at http://127.0.0.1:{http_port} "
        f"and grpc://127.0.0.1:{grpc_port}.\n"
        f"Stop it with: {shlex.join(command)} --project-name sdtriton down"
    )


def _make_writable(repository: Path) -> None:
    """The containers run as the repository's owner, and never as root."""
    if not repository.exists():
        repository.mkdir(parents=True)
        if os.getuid() == 0:
            os.chown(repository, _IMAGE_USER, _IMAGE_USER)
    if repository.stat().st_uid == 0:
        raise SdtritonError(
            f"{repository} is root's, and the containers don't run as root; "
            f"run `chown -R {_IMAGE_USER}:{_IMAGE_USER} {shlex.quote(str(repository))}`"
        )
