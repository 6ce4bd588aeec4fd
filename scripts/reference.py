"""`make docs`: rewrites the tables in docs/reference.md that derive from the code."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import click

from sdtriton.client.fields import FIELDS
from sdtriton.ops.cli import ops
from sdtriton.pipeline.sampling.schedulers import NAMED_SCHEDULERS

REFERENCE = Path(__file__).parents[1] / "docs/reference.md"
# Matches a marker comment, the table's name in it, and the table that follows it.
_TABLE = re.compile(r"(<!-- make docs: ([\w ]+) -->\n\n)(?:\|.*\n)*")

Row = tuple[str, ...]


def _input_rows() -> Iterator[Row]:
    yield "Input", "Type", "Meaning", "Allowed"
    for field in FIELDS.values():
        yield f"`{field.name}`", field.datatype, field.help, field.allowed


def _scheduler_rows() -> Iterator[Row]:
    yield "Name", "diffusers class", "Overrides"
    for name, (class_name, overrides) in NAMED_SCHEDULERS.items():
        yield f"`{name}`", f"`{class_name}`", ", ".join(f"`{key}={value!r}`" for key, value in overrides.items())


def _flag_rows(command: click.Command) -> Iterator[Row]:
    yield "Flag", "Meaning"
    for option in command.params:
        # An input's flag is described with the input.
        if option.name not in FIELDS and (record := option.get_help_record(click.Context(command))):
            yield f"`{record[0]}`", " ".join(record[1].split())


def _all_commands(name: str, command: click.Command) -> Iterator[tuple[str, click.Command]]:
    """Yields the command and all of its subcommands, each with its full name, such as "ops deploy reload"."""
    yield name, command
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from _all_commands(f"{name} {word}", subcommand)


def _to_markdown(rows: Iterable[Row]) -> str:
    header, *body = rows
    lines = (header, ("---",) * len(header), *body)
    return "".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |\n" for line in lines)


def refresh(text: str) -> str:
    """Returns the reference with each marked table generated again."""
    tables = {"inputs": _input_rows(), "schedulers": _scheduler_rows()}
    tables |= {name: _flag_rows(command) for name, command in _all_commands("ops", ops)}
    return _TABLE.sub(lambda match: match[1] + _to_markdown(tables[match[2]]), text)


if __name__ == "__main__":
    REFERENCE.write_text(refresh(REFERENCE.read_text(encoding="utf-8")), encoding="utf-8")
