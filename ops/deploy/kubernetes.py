"""`ops deploy kubernetes`: serves a repository on a cluster, with Helm."""

import re
from pathlib import Path

import click

from ...deployment.kubernetes.deploy import deploy
from ...deployment.kubernetes.dry_run import render_without_secrets
from ...deployment.kubernetes.release import Release
from ...deployment.kubernetes.values import (
    ChartValues,
    values_for_export,
    values_for_replicas,
    values_for_upload,
    with_secrets,
)
from ...pipeline.spec.manifest import DEMO_MODELS
from ..options import print_progress, read_key, repository_option, target_option
from .targets import target_of_repository


def _parse_release_name(text: str) -> str:
    if not re.fullmatch(r"[a-z]([a-z0-9-]{0,38}[a-z0-9])?", text):
        raise ValueError(f"{text!r} is not a name; use a letter, then up to 39 lower-case letters, digits and hyphens")
    return text


@click.command()
@repository_option
@click.option("--model", metavar="M", help="Export this Hugging Face id or `demo` in the cluster, and upload nothing.")
@target_option
@click.option("--image", metavar="IMAGE", help="The Dockerfile's image, pushed where the nodes can pull it.")
@click.option(
    "--replicas",
    type=click.IntRange(1, 1000),
    metavar="N",
    help="How many Triton servers to run, each with its own GPU. A first install has 2.",
)
@click.option(
    "--namespace",
    metavar="NAME",
    default="sdtriton",
    show_default=True,
    help="The namespace, which is created if it is missing.",
)
@click.option(
    "--release",
    "release_name",
    type=_parse_release_name,
    metavar="NAME",
    default="sdtriton",
    show_default=True,
    help="The Helm release's name.",
)
@click.option("--set", "set_flags", metavar="KEY=VALUE", multiple=True, help="One of the chart's values. Repeatable.")
@click.option(
    "--values",
    "value_files",
    type=click.Path(exists=True, dir_okay=False),
    multiple=True,
    help="A file of such values.",
)
@click.option("--no-wait", is_flag=True, help="Return without waiting for the replicas to be ready.")
@click.option("--dry-run", is_flag=True, help="Print the objects that it would apply, and change nothing.")
def kubernetes(
    repository: Path,
    model: str | None,
    target: str,
    image: str | None,
    replicas: int | None,
    namespace: str,
    release_name: str,
    set_flags: tuple[str, ...],
    value_files: tuple[str, ...],
    no_wait: bool,
    dry_run: bool,
) -> None:
    """Serve a repository on the cluster that kubectl points to, with Helm."""
    values = _source_values(repository, model, target) | values_for_replicas(replicas, set_flags)
    if image:
        values["image"] = image
    helm_flags = [f"--values={file}" for file in value_files] + [f"--set={setting}" for setting in set_flags]
    release = Release(release_name, namespace, helm_flags, print_progress)
    api_key = read_key()
    if dry_run:
        click.echo(render_without_secrets(release, values, api_key), nl=False)
        return
    to_upload = None if model else repository
    notes = deploy(release, with_secrets(values, api_key), to_upload, wait=not no_wait)
    click.echo("Applied." if no_wait else "Ready.")
    click.echo(notes)


def _source_values(repository: Path, model: str | None, target: str) -> ChartValues:
    """Returns the values that say where the pipelines come from: an upload, or an export in the cluster."""
    if not model:
        return values_for_upload(repository, target_of_repository(repository, target))
    if model not in DEMO_MODELS and Path(model).expanduser().exists():
        message = "the cluster can't read this machine's files; run `ops export` here, and leave --model out"
        raise click.BadParameter(message, param_hint="--model")
    return values_for_export(model, target)
