"""Generates a flag for each of a request's inputs."""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import click

from ...client.fields import FIELDS, Field, Values
from ...client.files.prompts.columns import SHORT_NAMES
from ...client.files.sizes import parse_size

Command = Callable[..., None]

EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
EXISTING_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
_FLAG_TYPES = {"text": str, "image": EXISTING_FILE, "integer": int, "number": float}


def add_options(command: Command, options: Sequence[Callable[[Command], Command]]) -> Command:
    """Adds them in this order. click lists options in the reverse of the order in which they are applied."""
    for option in reversed(options):
        command = option(command)
    return command


def input_flags(without: Collection[str] = ()) -> Callable[[Command], Command]:
    """Returns a decorator that adds `--size`, and a flag for every input but the prompt and those in `without`."""
    fields = [field for field in FIELDS.values() if field.name not in ("prompt", *without)]

    def add_flags(command: Command) -> Command:
        command = add_options(command, [_flag_for(field) for field in fields])
        return click.option("--size", type=parse_size, metavar="WxH", help="Width and height at once.")(command)

    return add_flags


def given_inputs(flags: dict[str, Any]) -> Values:
    """Returns the inputs whose flags the user gave, with `--size` split into width and height."""
    values = {key: value for key, value in flags.items() if value is not None}
    if size := values.pop("size", None):
        if values.keys() & {"width", "height"}:
            raise click.UsageError("Give either --size, or --width and --height.")
        values["width"], values["height"] = size
    return values


def _flag_for(field: Field) -> Callable[[Command], Command]:
    short_names = [short_name for short_name, name in SHORT_NAMES.items() if name == field.name]
    flags = [f"--{name.replace('_', '-')}" for name in (*short_names, field.name)]
    flag_type = click.Choice(field.choices) if field.choices else _FLAG_TYPES[field.kind]
    return click.option(*flags, field.name, type=flag_type, help=field.help)
