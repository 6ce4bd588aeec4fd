"""One Helm release of the chart, through the user's own `helm` and `kubectl`."""

import json
import shutil
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ...client.errors import SdtritonError
from ..options import tell

CHART = Path(__file__).parent / "chart"
_POLL_SECONDS = 2
_HINT_SECONDS = 120


class Installed(NamedTuple):
    job: str
    notes: str


@dataclass(frozen=True)
class Release:
    name: str
    namespace: str
    # The user's own, for Helm.
    flags: list[str]

    def render(self, values: dict[str, Any]) -> str:
        return self._helm(["template"], values)

    def install(self, values: dict[str, Any]) -> Installed:
        _require("kubectl")
        # What an earlier run set still holds, so that a change of --replicas needs no --image.
        upgrade = ["upgrade", "--install", "--create-namespace", "--reset-then-reuse-values", "--output=json"]
        release = json.loads(self._helm(upgrade, values))
        return Installed(f"{self.name}-export-{release['version']}", release["info"]["notes"].strip())

    def kubectl(self, *arguments: str) -> list[str]:
        return ["kubectl", f"--namespace={self.namespace}", *arguments]

    def read(self, kind: str, name: str) -> dict[str, Any]:
        return json.loads(_run(self.kubectl("get", kind, name, "--output=json")))

    def wait_for_job(self, job: str, *counts: str) -> dict[str, Any]:
        """Until one of these counts of its pods is above 0."""
        hint_at = time.monotonic() + _HINT_SECONDS
        while not any(map((found := self.read("job", job))["status"].get, counts)):
            if any(each["type"] == "Failed" for each in found["status"].get("conditions", [])):
                raise SdtritonError(f"The export failed; see `{' '.join(self.kubectl('logs', f'job/{job}'))}`")
            if time.monotonic() > hint_at and not found["status"].get("ready"):
                hint_at = float("inf")
                tell(f"Its pod has not started. `{' '.join(self.kubectl('get', 'events'))}` says what it waits for.")
            time.sleep(_POLL_SECONDS)
        return found

    def has_succeeded(self, job: str) -> bool:
        # Its status lags behind its pod.
        time.sleep(3 * _POLL_SECONDS)
        return bool(self.read("job", job)["status"].get("succeeded"))

    def wait_until_ready(self, job: str) -> None:
        tell(f"Waiting for the job {job}. Ctrl-C stops only the waiting.")
        self.wait_for_job(job, "succeeded")
        for part in ("gateway", "triton"):
            tell(f"Waiting for {self.name}-{part}. `{' '.join(self.kubectl('get', 'pods'))}` shows how it goes.")
            _run(self.kubectl("rollout", "status", f"deployment/{self.name}-{part}"))

    def _helm(self, action: list[str], values: dict[str, Any]) -> str:
        # On standard input, since they hold the key.
        command = ["helm", *action, self.name, str(CHART), f"--namespace={self.namespace}", *self.flags, "--values=-"]
        return _run(command, json.dumps(values))


def _require(program: str) -> None:
    if not shutil.which(program):
        raise SdtritonError(f"`{program}` is not installed; Kubernetes needs Helm 3.14 or later, and kubectl")


def _run(command: list[str], text: str = "") -> str:
    _require(command[0])
    result = subprocess.run(command, input=text, capture_output=True, encoding="utf-8")
    if result.returncode:
        cause = " ".join(result.stderr.split()).rpartition("Error: ")[2]
        raise SdtritonError(f"{command[0]} failed: {cause[:600]}")
    return result.stdout
