"""Prints a command's result as a table."""

import click


def print_table(rows: list[dict[str, str]]) -> None:
    """The rows' keys are the columns' titles."""
    lines = [[title.replace("_", " ").upper() for title in rows[0]], *(list(row.values()) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        click.echo("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())
