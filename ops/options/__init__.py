"""Options and helpers that several commands share."""

import os
import re
from pathlib import Path

import click

from ...client.fields import DEFAULT_NAME, NAME_PATTERN
from ...client.transport import DEFAULT_URL, KEY_PATTERN
from ...export.target import find_targets
from ...pipeline.spec.manifest import Manifest

KEY_VARIABLE = "SDTRITON_API_KEY"
PORT = click.IntRange(0, 65535)
_MOST_PER_MINUTE = 600_000


def parse_seconds(text: str | float) -> float:
    match = re.fullmatch(r"\s*(\d{1,7}\.?\d*|\.\d+)\s*s?\s*", str(text))
    if not match or not float(match[1]):
        raise ValueError(f"{text!r} is not a time; write seconds above 0, such as 60 or 2.5")
    return float(match[1])


def parse_rates(text: str) -> list[float]:
    """A minute. A number with no unit takes the next one's, so that `10,20,40/min` reads as it looks."""
    rates, unit = [], None
    for word in reversed(text.replace(" ", "").split(",")):
        match = re.fullmatch(r"([0-9]{1,7}(?:\.[0-9]+)?)(?:/(s|sec|m|min))?", word)
        unit = match and (match[2] or unit)
        rates.append(float(match[1]) * (60 if unit[0] == "s" else 1) if match and unit else 0)
    if not all(0 < rate <= _MOST_PER_MINUTE for rate in rates):
        raise ValueError(f"{text!r} is not a list of rates; write such as 40/min, 10,20,40/min or 2/s")
    return rates[::-1]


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
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not KEY_PATTERN.fullmatch(key):
        raise click.UsageError(f"{KEY_VARIABLE} must be ASCII with no spaces, since it travels in a header.")
    return key or None


def tell(news: str) -> None:
    """Progress goes to standard error, which keeps standard output for results."""
    click.echo(news, err=True)


def find_pipelines(repository: Path, name: str | None) -> list[Manifest]:
    """The one of that name, or all."""
    from ...model_repository.repository import open_repository

    manifests = open_repository(repository)
    if not (chosen := [manifest for manifest in manifests if name in (None, manifest.name)]):
        held = ", ".join(manifest.name for manifest in manifests)
        raise click.BadParameter(f"{repository} holds {held}, not {name}", param_hint="--name")
    return chosen
