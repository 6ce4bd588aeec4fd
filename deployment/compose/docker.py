"""Finds Docker Compose."""

import shutil
import subprocess

from ...client.errors import FixableError


def find_compose() -> list[str]:
    """Returns the command that runs Docker Compose: Docker's plugin, or the program on its own."""
    for command in (["docker", "compose"], ["docker-compose"]):
        if shutil.which(command[0]):
            version = subprocess.run([*command, "version", "--short"], capture_output=True, text=True)
            if version.returncode == 0 and not version.stdout.startswith("1."):
                return command
    raise FixableError(
        "Docker Compose 2 or later is not installed", fix="install it, or use `ops serve`, which needs none"
    )
