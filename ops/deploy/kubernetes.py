"""`ops deploy kubernetes`."""

import os
import re
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import click

from ...deployment.kubernetes.dry_run import show_objects
from ...deployment.kubernetes.release import Installed, Release, UnwritableVolumeError
from ...deployment.kubernetes.upload import fingerprint, upload
from ...model_repository.repository import open_repository
from ..options import read_key, repository_option, target_option, tell
from .targets import target_of_repository


def _parse_label(text: str) -> str:
    if not re.fullmatch(r"[a-z]([a-z0-9-]{0,38}[a-z0-9])?", text):
        raise ValueError(f"{text!r} is not a name; use a letter, then up to 39 lower-case letters, digits and hyphens")
    return text


@click.command()
@repository_option
@click.option("--model", metavar="M", help="Export this Hugging Face id or `demo` in the cluster, and send nothing.")
@target_option
@click.option("--image", metavar="IMAGE", help="Built from the Dockerfile, and pushed where the nodes can pull it.")
@click.option("--replicas", type=click.IntRange(1, 1000), metavar="N", help="Triton servers, a GPU each. At first 2.")
@click.option("--namespace", metavar="NAME", default="sdtriton", show_default=True, help="Made if it is missing.")
@click.option("--release", type=_parse_label, metavar="NAME", default="sdtriton", show_default=True, help="Helm's.")
@click.option("--set", "settings", metavar="KEY=VALUE", multiple=True, help="One of the chart's values. Repeatable.")
@click.option("--values", type=click.Path(exists=True, dir_okay=False), multiple=True, help="A file of such values.")
@click.option("--no-wait", is_flag=True, help="Return without waiting for the replicas to be ready.")
@click.option("--dry-run", is_flag=True, help="Print the objects that it would apply, and change nothing.")
def kubernetes(
    repository: Path,
    model: str | None,
    target: str,
    image: str | None,
    replicas: int | None,
    namespace: str,
    release: str,
    settings: tuple[str, ...],
    values: tuple[str, ...],
    no_wait: bool,
    dry_run: bool,
) -> None:
    """Serve a repository on the cluster that kubectl points to, with Helm."""
    chosen = _describe_source(repository, model, target)
    chosen |= {"image": image} if image else {}
    chosen |= _describe_replicas(replicas, settings)
    helm = Release(release, namespace, [*(f"--values={file}" for file in values), *(f"--set={s}" for s in settings)])
    with_secrets = _add_secrets(chosen)
    if dry_run:
        click.echo(show_objects(helm, chosen, with_secrets), nl=False)
        return

    def carry_out(installed: Installed) -> None:
        if not model:
            upload(repository, helm, installed.export_job)
        if not no_wait:
            helm.wait_until_ready(installed.jobs)

    installed = helm.install(with_secrets)
    try:
        carry_out(installed)
    except UnwritableVolumeError:
        # A claim of the user's may be a share that others write to.
        if not installed.has_own_volume:
            raise
        tell("The volume's driver doesn't apply fsGroup, so a container will run as root to give it to user 1000")
        carry_out(helm.install({**with_secrets, "models": {"takeOwnership": True}}))
    click.echo(f"{'Applied' if no_wait else 'Ready'}.\n{installed.notes}")


def _describe_replicas(replicas: int | None, settings: tuple[str, ...]) -> dict[str, Any]:
    """A count that is asked for now overrules `kubectl scale`, even if it is the one that was asked for before."""
    asked_now = {"replicasSetAt": datetime.now(timezone.utc).isoformat()}
    parts = re.findall(r"(?:^|,)(triton|gateway)\.replicas=", ",".join(settings))
    described: dict[str, Any] = dict.fromkeys(parts, asked_now)
    if replicas:
        described["triton"] = {**asked_now, "replicas": replicas}
    return described


def _add_secrets(chosen: dict[str, Any]) -> dict[str, Any]:
    values = dict(chosen)
    if key := read_key():
        values["apiKey"] = {"value": key}
    if "model" in chosen["export"] and (token := os.environ.get("HF_TOKEN")):
        values["export"] = {**chosen["export"], "hfToken": token}
    return values


def _describe_source(repository: Path, model: str | None, target: str) -> dict[str, Any]:
    if not model:
        names = [manifest.name for manifest in open_repository(repository)]
        return {
            "target": target_of_repository(repository, target),
            "export": {"upload": fingerprint(repository)},
            "autoscaling": {"pipelines": names if len(names) > 1 else []},
        }
    if model != "demo" and Path(model).expanduser().exists():
        message = "the cluster can't read this machine's files; run `ops export` here, and leave --model out"
        raise click.BadParameter(message, param_hint="--model")
    source: dict[str, Any] = {"export": {"model": model, "upload": ""}, "autoscaling": {"pipelines": []}}
    # This machine's hardware says nothing about the cluster's.
    if target != "auto":
        source["target"] = target
    return source
