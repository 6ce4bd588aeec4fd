"""A flag for each of a pipeline's inputs."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import click

from ...client.fields import FIELDS, Values
from ...client.files.prompts.columns import SHORT_NAMES
from ...client.files.sizes import parse_size

Command = Callable[..., None]

EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_FLAG_TYPES = {"text": str, "image": EXISTING_FILE, "integer": int, "number": float}


def input_flags(without: Collection[str] = ()) -> Callable[[Command], Command]:
    def add(command: Command) -> Command:
        for field in reversed([field for field in FIELDS.values() if field.name not in ("prompt", *without)]):
            names = [short for short, name in SHORT_NAMES.items() if name == field.name] + [field.name]
            command = click.option(
                *(f"--{name.replace('_', '-')}" for name in names),
                field.name,
                type=click.Choice(field.choices) if field.choices else _FLAG_TYPES[field.kind],
                help=field.help,
            )(command)
        return click.option("--size", type=parse_size, metavar="WxH", help="Width and height at once.")(command)

    return add


def given_inputs(flags: dict[str, Any]) -> Values:
    values = {key: value for key, value in flags.items() if value is not None}
    if size := values.pop("size", None):
        if values.keys() & {"width", "height"}:
            raise click.UsageError("Give either --size, or --width and --height.")
        values["width"], values["height"] = size
    return values
