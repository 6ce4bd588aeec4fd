"""Runs the Docker Compose commands that build the image, prepare the repository and start the server."""

import os
import shlex
import subprocess
from pathlib import Path
from typing import NamedTuple

from ...client.errors import SdtritonError
from ...client.reporting import Report
from ...model_repository.data_folder import make_data_folder
from ...pipeline.spec.manifest import STATE_FOLDER
from .compose_file import ComposeOptions, render_compose_file
from .image import context_folder, write_context

_COMPOSE_FILE = "docker-compose.yml"
_IMAGE_USER = 1000


class _Step(NamedTuple):
    """One Compose command."""

    arguments: list[str]
    # The service whose log to show if the command fails. Compose itself says only that it is not healthy.
    log_on_failure: str | None = None


# They run one at a time, so that a long export shows its progress, and a failed one leaves the old server running.
_SERVER_STEPS = [
    _Step(["build", "export"]),
    _Step(["run", "--rm", "--no-TTY", "export"]),
    _Step(["up", "--detach", "--wait", "--no-deps", "--force-recreate", "triton"], log_on_failure="triton"),
]
_MONITORING_STEP = _Step(["up", "--detach", "--no-deps", "--force-recreate", "prometheus", "grafana"])


def describe_deployment(options: ComposeOptions) -> str:
    """Returns the compose file that `deploy` would write, under comments with the commands that it would run."""
    commands = [shlex.join(["docker", "compose", "--file", _COMPOSE_FILE, *step.arguments]) for step in _steps(options)]
    return "".join(f"# {command}\n" for command in commands) + render_compose_file(options, context_folder())


def deploy(options: ComposeOptions, compose_command: list[str], report: Report) -> None:
    """Returns once the server is healthy. `compose_command` is what `find_compose` returned."""
    context = context_folder()
    content = render_compose_file(options, context)
    _make_writable(options.repository)
    _make_state_folder(options.repository)
    write_context(context)
    # It is beside the build context and not in it, so that a change of ports rebuilds nothing.
    compose_file = context.with_name(_COMPOSE_FILE)
    compose_file.write_text(content, encoding="utf-8")
    for step in _steps(options):
        _run_step(step, compose_command, compose_file, report)


def _steps(options: ComposeOptions) -> list[_Step]:
    if options.monitoring:
        return [*_SERVER_STEPS, _MONITORING_STEP]
    return _SERVER_STEPS


def _run_step(step: _Step, compose_command: list[str], compose_file: Path, report: Report) -> None:
    shown = shlex.join([*compose_command, *step.arguments])
    report(shown)
    compose = [*compose_command, "--file", str(compose_file)]
    if subprocess.run([*compose, *step.arguments], stdin=subprocess.DEVNULL).returncode == 0:
        return
    if step.log_on_failure:
        subprocess.run([*compose, "logs", "--tail=20", step.log_on_failure], stdin=subprocess.DEVNULL)
    raise SdtritonError(f"`{shown}` failed, as it says above; `ops doctor` may know why")


def _make_writable(repository: Path) -> None:
    """Makes sure that the repository exists and is not root's, since the containers run as its owner."""
    if not repository.exists():
        repository.mkdir(parents=True)
        if os.getuid() == 0:
            os.chown(repository, _IMAGE_USER, _IMAGE_USER)
    if repository.stat().st_uid == 0:
        raise SdtritonError(
            f"{repository} is root's, and the containers don't run as root; "
            f"run `chown -R {_IMAGE_USER}:{_IMAGE_USER} {shlex.quote(str(repository))}`"
        )


def _make_state_folder(repository: Path) -> None:
    """Docker would make a missing folder for the mount itself, but as root, and the server could not write to it."""
    folder = repository / STATE_FOLDER
    if folder.exists():
        return
    make_data_folder(repository)
    folder.mkdir(0o711)
    if os.getuid() == 0:
        owner = repository.stat()
        for path in (folder.parent, *folder.parent.glob("*"), *folder.parent.glob("1/*")):
            os.chown(path, owner.st_uid, owner.st_gid, follow_symlinks=False)
