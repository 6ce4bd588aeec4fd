"""Reads prompts from CSV and TSV files with a header, as Excel or Notepad saves them."""

import csv
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ...errors import InvalidRequestError
from .columns import CAPTION_NAMES, INPUT_NAMES, Row, column_name, intended_input, name_columns

# A spreadsheet may have a title and notes above its header.
_MAX_HEADER_LINE = 10
_DATA_SET_COLUMNS = ("id", "image_id", "url")


class Header(NamedTuple):
    """A table's header row, and the delimiter that splits it."""

    line: int
    delimiter: str
    titles: tuple[str, ...]

    @property
    def names(self) -> list[str]:
        return [column_name(title) for title in self.titles]


def find_header(lines: list[str], is_table: bool) -> Header | None:
    """Looks for a header in the first lines. `is_table` says that the file is named as a CSV or TSV file."""
    non_blank = [(number, line) for number, line in enumerate(lines[:100], 1) if line.strip()]
    candidates = []
    # In a .txt, only the first line can be a header: further down, "prompt" is just a word.
    lines_to_try = _MAX_HEADER_LINE if is_table else 1
    for number, line in non_blank[:lines_to_try]:
        for delimiter in ",\t;|":
            titles = next(csv.reader([line[:10_000].rstrip("\n")], delimiter=delimiter, skipinitialspace=True))
            header = Header(number, delimiter, tuple(titles))
            # Prose has a space after its commas.
            is_prose = delimiter != "\t" and f"{delimiter} " in line
            has_cells = not is_prose and (is_table or (delimiter == "\t" and len(titles) > 1))
            if _has_prompt_column(header.names, has_cells):
                candidates.append(header)
    for header in candidates:
        # A line that names several inputs is surely the header, and a lone "Prompts" above it is the sheet's title.
        if "prompt" in header.names and sum(name in INPUT_NAMES for name in header.names) > 1:
            return header
    return next(iter(candidates), None)


def _has_prompt_column(names: list[str], has_cells: bool) -> bool:
    """Tells whether a line with these names is a header. `has_cells` says that it looks like a row, not prose."""
    if "prompt" in names:
        return True
    has_other_columns = any(name in INPUT_NAMES or name in _DATA_SET_COLUMNS for name in names)
    if any(name in CAPTION_NAMES for name in names):
        # "text" alone is not enough, since "a poster, text, watermark" is a prompt.
        return has_cells or has_other_columns
    # A header with a typo counts too, so that the typo is reported, and whole rows are not used as prompts.
    return has_other_columns and any(intended_input(name) == "prompt" for name in names)


def read_table_rows(path: Path, lines: list[str], header: Header) -> Iterator[Row]:
    """Yields the rows below the header, each with as many cells as the header has titles."""
    try:
        name_columns(header.titles)
    except ValueError as error:
        raise InvalidRequestError(f"{path}, line {header.line}: {error}") from None
    names = header.names
    for line, cells in _split_rows(path, lines, header):
        if any(map(str.strip, cells[len(names) :])):
            raise InvalidRequestError(
                f"{path}, line {line}: more cells than the header has; put quotes around text that holds a "
                f"{header.delimiter!r}"
            )
        # A file that was made by joining several tables repeats its header.
        if [column_name(cell) for cell in cells] == names:
            continue
        padded = cells + [""] * len(names)
        yield Row(line, header.titles, padded[: len(names)])


def _split_rows(path: Path, lines: list[str], header: Header) -> Iterator[tuple[int, list[str]]]:
    """Yields the line that each row starts on, and its cells. A quoted cell may span several lines."""
    position = header.line
    while position < len(lines):
        rest = (lines[index] for index in range(position, len(lines)))
        reader = csv.reader(rest, delimiter=header.delimiter, strict=True, skipinitialspace=True)
        plain = lines[position].rstrip("\n")
        try:
            cells, length = next(reader), reader.line_num
        except csv.Error:
            # In plain TSV or a single column, the quote is no CSV quoting but the start of the prompt.
            if len(header.titles) > 1 and header.delimiter != "\t":
                raise InvalidRequestError(
                    f"{path}, line {position + 1}: a quote is out of place; in a quoted cell, write a quote twice"
                ) from None
            cells, length = plain.split(header.delimiter), 1
        # With one column, a comma is part of the prompt.
        if len(header.titles) == 1 and len(cells) > 1:
            cells, length = [plain], 1
        yield position + 1, cells
        position += length
