"""One Helm release of the chart, through the user's own `helm` and `kubectl`."""

import json
import os
import shutil
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ...client.errors import SdtritonError
from ...ops.options import tell

# The manual links to this place.
CHART = Path(__file__).parents[2] / "ops/deploy/chart"
_POLL_SECONDS = 2
_HINT_SECONDS = 120


class UnwritableVolumeError(SdtritonError):
    pass


class Installed(NamedTuple):
    export_job: str
    # With the one that resumes a paused rollout, if there is one.
    jobs: list[str]
    has_own_volume: bool
    notes: str


@dataclass(frozen=True)
class Release:
    name: str
    namespace: str
    # The user's own, for Helm.
    flags: list[str]

    def render(self, values: dict[str, Any]) -> str:
        """The objects of a first install. No cluster is asked."""
        return self._helm(["template"], values)

    def rehearse(self, values: dict[str, Any]) -> str:
        """The objects that `install` would apply now, secrets included."""
        return self._upgrade(values, "--dry-run=server")["manifest"]

    def install(self, values: dict[str, Any]) -> Installed:
        _require("kubectl")
        release = self._upgrade(values)
        objects = [(each["kind"], each["metadata"]["name"]) for each in yaml.safe_load_all(release["manifest"])]
        return Installed(
            export_job=f"{self.name}-export-{release['version']}",
            jobs=sorted(name for kind, name in objects if kind == "Job"),
            has_own_volume=any(kind == "PersistentVolumeClaim" for kind, _ in objects),
            notes=release["info"]["notes"].strip(),
        )

    def kubectl(self, *arguments: str) -> list[str]:
        return ["kubectl", f"--namespace={self.namespace}", *arguments]

    def read(self, kind: str, name: str) -> dict[str, Any]:
        return json.loads(_run(self.kubectl("get", kind, name, "--output=json")))

    def wait_for_job(self, job: str, *counts: str) -> dict[str, Any]:
        """Until one of these counts of its pods is above 0."""
        hint_at = time.monotonic() + _HINT_SECONDS
        while not any(map((found := self.read("job", job))["status"].get, counts)):
            failures = [each for each in found["status"].get("conditions", []) if each["type"] == "Failed"]
            # The export job's policy has this one rule.
            if any(failure.get("reason") == "PodFailurePolicy" for failure in failures):
                raise UnwritableVolumeError(
                    "User 1000 can't write to the models' volume, since its driver doesn't apply fsGroup;\n"
                    "give its folder to that user on the storage's server, or pass --set models.takeOwnership=true"
                )
            if failures:
                logs = " ".join(self.kubectl("logs", "--all-containers", f"job/{job}"))
                raise SdtritonError(f"The job {job} failed; see `{logs}`")
            if time.monotonic() > hint_at and not found["status"].get("ready"):
                hint_at = float("inf")
                tell(f"Its pod has not started. `{' '.join(self.kubectl('get', 'events'))}` says what it waits for.")
            time.sleep(_POLL_SECONDS)
        return found

    def has_succeeded(self, job: str) -> bool:
        # Its status lags behind its pod.
        time.sleep(3 * _POLL_SECONDS)
        return bool(self.read("job", job)["status"].get("succeeded"))

    def wait_until_ready(self, jobs: list[str]) -> None:
        for job in jobs:
            tell(f"Waiting for the job {job}. Ctrl-C stops only the waiting.")
            self.wait_for_job(job, "succeeded")
        for part in ("gateway", "triton"):
            tell(f"Waiting for {self.name}-{part}. `{' '.join(self.kubectl('get', 'pods'))}` shows how it goes.")
            _run(self.kubectl("rollout", "status", f"deployment/{self.name}-{part}"))

    def _upgrade(self, values: dict[str, Any], *flags: str) -> dict[str, Any]:
        # What an earlier run set still holds, so that a change of --replicas needs no --image.
        upgrade = ["upgrade", "--install", "--create-namespace", "--reset-then-reuse-values", "--output=json", *flags]
        # Helm 4 otherwise refuses to change a field that `kubectl scale` or an autoscaler has written.
        if not _run(["helm", "version", "--short"]).startswith("v3."):
            upgrade += ["--server-side=true", "--force-conflicts"]
        return json.loads(self._helm(upgrade, values))

    def _helm(self, action: list[str], values: dict[str, Any]) -> str:
        # On standard input, since they hold the key.
        command = ["helm", *action, self.name, str(CHART), f"--namespace={self.namespace}", *self.flags, "--values=-"]
        return _run(command, json.dumps(values))


def has_cluster() -> bool:
    """Whether kubectl points to one, by its configuration or from inside a pod."""
    if not shutil.which("kubectl"):
        return False
    context = subprocess.run(["kubectl", "config", "current-context"], capture_output=True)
    return context.returncode == 0 or "KUBERNETES_SERVICE_HOST" in os.environ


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
