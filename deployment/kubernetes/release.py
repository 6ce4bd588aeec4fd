"""Installs one Helm release of the chart, and waits for its jobs and deployments."""

import json
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ...client.errors import SdtritonError
from ...client.reporting import Report
from .programs import require_program, run_program
from .values import ChartValues

# The chart stays in ops/, because released versions of the manual link to it there.
CHART = Path(__file__).parents[2] / "ops/deploy/chart"
_POLL_SECONDS = 2
# If a job's pod has not started after this long, the user is told how to find out why.
_HINT_SECONDS = 120


class UnwritableVolumeError(SdtritonError):
    """The export job's user can't write to the models' volume."""


class Revision(NamedTuple):
    """What one install or upgrade of the release created."""

    export_job: str
    # The export job, and the job that resumes a paused rollout if there is one.
    jobs: list[str]
    # False if the user supplied a claim of their own.
    has_own_volume: bool
    # The chart's NOTES.txt, for the user.
    notes: str


@dataclass(frozen=True)
class Release:
    """A Helm release of the chart, which need not be installed yet."""

    name: str
    namespace: str
    # The user's own --values and --set.
    helm_flags: list[str]
    report: Report

    def render_first_install(self, values: ChartValues) -> str:
        """Returns the objects of a first install as YAML, without asking any cluster."""
        return self._helm(["template"], values)

    def render_upgrade(self, values: ChartValues) -> str:
        """Returns the objects that `install` would apply now as YAML, secrets included."""
        return self._upgrade(values, "--dry-run=server")["manifest"]

    def install(self, values: ChartValues) -> Revision:
        """Installs or upgrades the release, without waiting for its pods."""
        require_program("kubectl")
        release = self._upgrade(values)
        objects = list(yaml.safe_load_all(release["manifest"]))
        return Revision(
            export_job=f"{self.name}-export-{release['version']}",
            jobs=sorted(each["metadata"]["name"] for each in objects if each["kind"] == "Job"),
            has_own_volume=any(each["kind"] == "PersistentVolumeClaim" for each in objects),
            notes=release["info"]["notes"].strip(),
        )

    def kubectl_command(self, *arguments: str) -> list[str]:
        return ["kubectl", f"--namespace={self.namespace}", *arguments]

    def wait_for_job(self, name: str, *pod_states: str) -> dict[str, Any]:
        """Waits until the job has a pod in one of these states, such as "ready" or "succeeded", and returns the job."""
        hint_at = time.monotonic() + _HINT_SECONDS
        has_hinted = False
        while True:
            job = self._read_job(name)
            if any(job["status"].get(state) for state in pod_states):
                return job
            self._raise_if_failed(name, job["status"])
            if not has_hinted and time.monotonic() > hint_at and not job["status"].get("ready"):
                has_hinted = True
                events = " ".join(self.kubectl_command("get", "events"))
                self.report(f"Its pod has not started. `{events}` says what it waits for.")
            time.sleep(_POLL_SECONDS)

    def has_succeeded(self, job: str) -> bool:
        # A job's status lags behind its pod.
        time.sleep(3 * _POLL_SECONDS)
        return bool(self._read_job(job)["status"].get("succeeded"))

    def wait_until_ready(self, jobs: list[str]) -> None:
        """Waits for the jobs to succeed, and then for the gateway's and Triton's rollouts."""
        for job in jobs:
            self.report(f"Waiting for the job {job}. Ctrl-C stops only the waiting.")
            self.wait_for_job(job, "succeeded")
        get_pods = " ".join(self.kubectl_command("get", "pods"))
        for component in ("gateway", "triton"):
            self.report(f"Waiting for {self.name}-{component}. `{get_pods}` shows how it goes.")
            run_program(self.kubectl_command("rollout", "status", f"deployment/{self.name}-{component}"))

    def _read_job(self, name: str) -> dict[str, Any]:
        return json.loads(run_program(self.kubectl_command("get", "job", name, "--output=json")))

    def _raise_if_failed(self, job: str, status: dict[str, Any]) -> None:
        failures = [condition for condition in status.get("conditions", []) if condition["type"] == "Failed"]
        # The only rule in the export job's podFailurePolicy matches a failed check of the volume.
        if any(failure.get("reason") == "PodFailurePolicy" for failure in failures):
            raise UnwritableVolumeError(
                "User 1000 can't write to the models' volume, since its driver doesn't apply fsGroup;\n"
                "give its folder to that user on the storage's server, or pass --set models.takeOwnership=true"
            )
        if failures:
            logs = " ".join(self.kubectl_command("logs", "--all-containers", f"job/{job}"))
            raise SdtritonError(f"The job {job} failed; see `{logs}`")

    def _upgrade(self, values: ChartValues, *flags: str) -> dict[str, Any]:
        # The values of earlier runs are reused, so that a change of --replicas needs no --image.
        upgrade = ["upgrade", "--install", "--create-namespace", "--reset-then-reuse-values", "--output=json", *flags]
        # Helm 4 otherwise refuses to change a field that `kubectl scale` or an autoscaler has written.
        if not run_program(["helm", "version", "--short"]).startswith("v3."):
            upgrade += ["--server-side=true", "--force-conflicts"]
        return json.loads(self._helm(upgrade, values))

    def _helm(self, action: list[str], values: ChartValues) -> str:
        command = ["helm", *action, self.name, str(CHART), f"--namespace={self.namespace}", *self.helm_flags]
        # The values go through standard input, since they hold the API key.
        return run_program([*command, "--values=-"], json.dumps(values))
