"""Reads `--prompts FILE`, which has one prompt per line, a table with a header, or JSON Lines."""

import io
import re
from pathlib import Path
from typing import NamedTuple

import webencodings

from ...errors import InvalidRequestError
from ...fields import Values
from ...reporting import Report
from .columns import Row, read_row
from .json_lines import read_json_rows
from .tables import find_header, read_table_rows
from .text import read_text

_TABLE_SUFFIXES = (".csv", ".tsv")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
# These formats are text too, so their markup would end up in the prompts.
_MARKUP_SUFFIXES = (".rtf", ".html", ".htm", ".xml", ".yaml", ".yml", ".toml")
# A brace alone doesn't make a file JSON, since "{red|blue} car" is a prompt.
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')


class PromptEntry(NamedTuple):
    """The inputs that one row of a prompt file gives, with the line that it starts on."""

    # None for a prompt that is not from a file.
    line: int | None
    values: Values
    # Where the user has named its picture: a path in the output folder.
    filename: str | None = None


def read_prompts(path: Path, warn: Report, encoding: webencodings.Encoding | None = None) -> list[PromptEntry]:
    """Returns an entry for each row that isn't empty. Raises InvalidRequestError if the file could be misread."""
    entries = []
    ignored_titles = []
    for row in _read_rows(path, encoding):
        try:
            values, unknown = read_row(row, path.parent)
        except ValueError as error:
            raise InvalidRequestError(f"{path}, line {row.line}: {error}") from None
        ignored_titles += unknown
        if not values:
            continue
        # A row with an input image needs no prompt. Any other row without one is a mistake, or a spreadsheet's totals.
        if not values.keys() & {"prompt", "init_image", "control_image"}:
            raise InvalidRequestError(f"{path}, line {row.line}: the prompt is empty; write one, or remove the row")
        filename = values.pop("filename", None)
        entries.append(PromptEntry(row.line, {"prompt": "", **values}, filename))
    if not entries:
        raise InvalidRequestError(f"{path} holds no prompts")
    if ignored_titles:
        ignored = ", ".join(dict.fromkeys(ignored_titles))
        warn(f"{path} has columns that are not inputs, and they are ignored: {ignored}")
    return entries


def _read_rows(path: Path, encoding: webencodings.Encoding | None) -> list[Row]:
    """Detects the file's format from its suffix and its first lines, and splits it into rows."""
    suffix = path.suffix.lower()
    if suffix in _MARKUP_SUFFIXES:
        raise InvalidRequestError(f"{path} is not a list of prompts; save it as plain text, CSV, TSV or JSON Lines")
    lines = io.StringIO(read_text(path, encoding), newline=None).readlines()
    # A list that was copied from a chat may still have its code fence.
    lines = [re.sub(r"^```\w*[ \t]*$", "", line) for line in lines]
    text = "".join(lines)
    if suffix in _JSON_SUFFIXES or _JSON_START.match(text):
        return list(read_json_rows(path, text))
    is_table = suffix in _TABLE_SUFFIXES
    if header := find_header(lines, is_table):
        return list(read_table_rows(path, lines, header))
    if is_table and text.strip():
        raise InvalidRequestError(
            f"{path} has no column named prompt, caption or text; add a header, or name a plain list .txt"
        )
    return [Row(number, ("prompt",), [line]) for number, line in enumerate(lines, 1)]
