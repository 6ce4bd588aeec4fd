"""`make docs`: rewrites the tables in docs/reference.md that derive from the code."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import click

from sdtriton.client.fields import FIELDS
from sdtriton.ops.cli import ops
from sdtriton.pipeline.sampling.schedulers import NAMED_SCHEDULERS

REFERENCE = Path(__file__).parents[1] / "docs/reference.md"
_TABLE = re.compile(r"(<!-- make docs: ([\w ]+) -->\n\n)(?:\|.*\n)*")

Row = tuple[str, ...]


def _inputs() -> Iterator[Row]:
    yield "Input", "Type", "Meaning", "Allowed"
    for field in FIELDS.values():
        yield f"`{field.name}`", field.datatype, field.help, field.allowed


def _schedulers() -> Iterator[Row]:
    yield "Name", "diffusers class", "Overrides"
    for name, (class_name, overrides) in NAMED_SCHEDULERS.items():
        yield f"`{name}`", f"`{class_name}`", ", ".join(f"`{key}={value!r}`" for key, value in overrides.items())


def _flags(command: click.Command) -> Iterator[Row]:
    yield "Flag", "Meaning"
    for option in command.params:
        # An input's flag is described with the input.
        if option.name not in FIELDS and (record := option.get_help_record(click.Context(command))):
            yield f"`{record[0]}`", " ".join(record[1].split())


def _commands(name: str, command: click.Command) -> Iterator[tuple[str, click.Command]]:
    yield name, command
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from _commands(f"{name} {word}", subcommand)


def _markdown(rows: Iterable[Row]) -> str:
    header, *body = rows
    lines = (header, ("---",) * len(header), *body)
    return "".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |\n" for line in lines)


def refresh(text: str) -> str:
    tables = {"inputs": _inputs(), "schedulers": _schedulers()}
    tables |= {name: _flags(command) for name, command in _commands("ops", ops)}
    return _TABLE.sub(lambda match: match[1] + _markdown(tables[match[2]]), text)


if __name__ == "__main__":
    REFERENCE.write_text(refresh(REFERENCE.read_text(encoding="utf-8")), encoding="utf-8")
