"""`ops deploy kubernetes`."""

import os
import re
from pathlib import Path
from typing import Any

import click

from ..gateway import KEY_VARIABLE, read_key
from ..options import repository_option, target_option, tell
from .release import Release
from .targets import target_of_repository
from .upload import fingerprint, upload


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
@click.option("--dry-run", is_flag=True, help="Print the objects, and change nothing.")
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
    chosen |= {"triton": {"replicas": replicas}} if replicas else {}
    helm = Release(release, namespace, [*(f"--values={file}" for file in values), *(f"--set={s}" for s in settings)])
    if dry_run:
        if read_key():
            tell(f"{KEY_VARIABLE} is left out of what is printed, and a random key stands in its place.")
        click.echo(helm.render(chosen), nl=False)
        return
    chosen |= {"apiKey": {"value": key}} if (key := read_key()) else {}
    chosen["export"] |= {"hfToken": token} if model and (token := os.environ.get("HF_TOKEN")) else {}
    installed = helm.install(chosen)
    if not model:
        upload(repository, helm, installed.job)
    if not no_wait:
        helm.wait_until_ready(installed.job)
    click.echo(f"{'Applied' if no_wait else 'Ready'}.\n{installed.notes}")


def _describe_source(repository: Path, model: str | None, target: str) -> dict[str, Any]:
    if not model:
        return {"target": target_of_repository(repository, target), "export": {"upload": fingerprint(repository)}}
    if model != "demo" and Path(model).expanduser().exists():
        message = "the cluster can't read this machine's files; run `ops export` here, and leave --model out"
        raise click.BadParameter(message, param_hint="--model")
    # This machine's hardware says nothing about the cluster's.
    return {"export": {"model": model, "upload": ""}, **({} if target == "auto" else {"target": target})}
