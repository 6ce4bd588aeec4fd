"""Declares the options that several commands share. click shows a `parse_` function's ValueError as a wrong call."""

import os
import re
from pathlib import Path

import click

from ...client.address import DEFAULT_URL
from ...client.fields import DEFAULT_NAME, NAME_PATTERN
from ...client.transport import KEY_PATTERN
from ...export.target import find_targets
from ...pipeline.spec.manifest import Manifest

KEY_VARIABLE = "SDTRITON_API_KEY"
PORT = click.IntRange(0, 65535)
_MAX_RATE_PER_MINUTE = 600_000


def parse_seconds(text: str | float) -> float:
    match = re.fullmatch(r"\s*(\d{1,7}\.?\d*|\.\d+)\s*s?\s*", str(text))
    if not match or not float(match[1]):
        raise ValueError(f"{text!r} is not a time; write seconds above 0, such as 60 or 2.5")
    return float(match[1])


def parse_amount(text: str | float) -> float:
    if not re.fullmatch(r"\s*(\d{1,9}\.?\d*|\.\d+)\s*", str(text)) or not float(text):
        raise ValueError(f"{text!r} is not an amount; write a number above 0 with no unit, such as 20 or 0.5")
    return float(text)


def parse_rates(text: str) -> list[float]:
    """Returns the rates in requests per minute. A number with no unit takes the next one's, as in `10,20,40/min`."""
    not_rates = ValueError(f"{text!r} is not a list of rates; write such as 40/min, 10,20,40/min or 2/s")
    rates: list[float] = []
    unit = None
    for word in reversed(text.replace(" ", "").split(",")):
        match = re.fullmatch(r"([0-9]{1,7}(?:\.[0-9]+)?)(?:/(s|sec|m|min))?", word)
        if not match:
            raise not_rates
        unit = match[2] or unit
        rate = float(match[1])
        if unit in ("s", "sec"):
            rate *= 60
        if not unit or not 0 < rate <= _MAX_RATE_PER_MINUTE:
            raise not_rates
        rates.insert(0, rate)
    return rates


def parse_name(text: str) -> str:
    if not NAME_PATTERN.fullmatch(text):
        raise ValueError(f"{text!r} is not a name; use up to 64 lower-case letters, digits and hyphens")
    return text


name_option = click.option(
    "--name", type=parse_name, metavar="NAME", default=DEFAULT_NAME, show_default=True, help="The pipeline's name."
)
repository_option = click.option(
    "--repository",
    type=click.Path(file_okay=False, path_type=Path),
    default="models",
    show_default=True,
    help="The Triton model repository.",
)
target_option = click.option(
    "--target",
    type=click.Choice(["auto", *find_targets()]),
    default="auto",
    show_default=True,
    help="The hardware. `auto` takes the fastest that is here, and says why.",
)
url_option = click.option(
    "--url",
    metavar="URL",
    default=DEFAULT_URL,
    show_default=True,
    help=f"http://HOST:PORT or grpc://HOST:PORT. A gateway's key is read from {KEY_VARIABLE}.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Report as JSON.")


def read_key() -> str | None:
    """Returns the gateway's API key from the environment, if one is set."""
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not KEY_PATTERN.fullmatch(key):
        raise click.UsageError(f"{KEY_VARIABLE} must be ASCII with no spaces, since it travels in a header.")
    return key or None


def print_progress(message: str) -> None:
    """Prints progress on standard error, which keeps standard output for results."""
    click.echo(message, err=True)


def find_pipelines(repository: Path, name: str | None) -> list[Manifest]:
    """Returns the repository's pipeline that `--name` names, or all of its pipelines if the name is None."""
    from ...model_repository.repository import open_repository

    manifests = open_repository(repository)
    chosen = [manifest for manifest in manifests if name in (None, manifest.name)]
    if not chosen:
        held = ", ".join(manifest.name for manifest in manifests)
        raise click.BadParameter(f"{repository} holds {held}, not {name}", param_hint="--name")
    return chosen
