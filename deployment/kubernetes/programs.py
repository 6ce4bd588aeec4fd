"""Runs the user's own `helm` and `kubectl`."""

import os
import shutil
import subprocess

from ...client.errors import SdtritonError


def require_program(program: str) -> None:
    if not shutil.which(program):
        raise SdtritonError(f"`{program}` is not installed; Kubernetes needs Helm 3.14 or later, and kubectl")


def run_program(command: list[str], stdin: str = "") -> str:
    """Returns the program's output. If it fails, this raises SdtritonError with its last error message."""
    require_program(command[0])
    result = subprocess.run(command, input=stdin, capture_output=True, encoding="utf-8")
    if result.returncode:
        cause = " ".join(result.stderr.split()).rpartition("Error: ")[2]
        raise SdtritonError(f"{command[0]} failed: {cause[:600]}")
    return result.stdout


def has_cluster() -> bool:
    """Tells whether kubectl points to a cluster, through its configuration or by running inside a pod."""
    if not shutil.which("kubectl"):
        return False
    context = subprocess.run(["kubectl", "config", "current-context"], capture_output=True)
    return context.returncode == 0 or "KUBERNETES_SERVICE_HOST" in os.environ
