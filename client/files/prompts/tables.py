"""CSV and TSV with a header, as Excel or Notepad saves them."""

import csv
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ...errors import InvalidRequestError
from .columns import CAPTION_NAMES, INPUT_NAMES, Row, column_name, meant_input, name_columns

# Room for a title and notes above the header.
_HEADER_WITHIN_LINES = 10
_DATA_SET_COLUMNS = ("id", "image_id", "file_name", "filename", "url")


class Header(NamedTuple):
    line: int
    delimiter: str
    titles: tuple[str, ...]

    @property
    def names(self) -> list[str]:
        return [column_name(title) for title in self.titles]


def find_header(lines: list[str], is_table: bool) -> Header | None:
    filled = [(number, line) for number, line in enumerate(lines[:100], 1) if line.strip()]
    candidates = []
    # In a .txt, only a first line can be a header: further down, "prompt" is just a word.
    for number, line in filled[: _HEADER_WITHIN_LINES if is_table else 1]:
        for delimiter in ",\t;|":
            titles = next(csv.reader([line[:10_000].rstrip("\n")], delimiter=delimiter, skipinitialspace=True))
            header = Header(number, delimiter, tuple(titles))
            # Prose has a space after its commas.
            is_prose = delimiter != "\t" and f"{delimiter} " in line
            has_cells = not is_prose and (is_table or (delimiter == "\t" and len(titles) > 1))
            if _names_the_prompt(header.names, has_cells):
                candidates.append(header)
    for header in candidates:
        # This is surely the header, and a "Prompts" above it is the sheet's title.
        if "prompt" in header.names and sum(name in INPUT_NAMES for name in header.names) > 1:
            return header
    return next(iter(candidates), None)


def _names_the_prompt(names: list[str], has_cells: bool) -> bool:
    if "prompt" in names:
        return True
    has_other_columns = any(name in INPUT_NAMES or name in _DATA_SET_COLUMNS for name in names)
    if any(name in CAPTION_NAMES for name in names):
        # "a poster, text, watermark" is a prompt.
        return has_cells or has_other_columns
    # So that the slip is reported, and the rows are not drawn whole.
    return has_other_columns and any(meant_input(name) == "prompt" for name in names)


def read_table_rows(path: Path, lines: list[str], header: Header) -> Iterator[Row]:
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
        # Tables that were joined each bring their header.
        if [column_name(cell) for cell in cells] != names:
            yield Row(line, header.titles, (cells + [""] * len(names))[: len(names)])


def _split_rows(path: Path, lines: list[str], header: Header) -> Iterator[tuple[int, list[str]]]:
    """Each row, with the line that it starts on."""
    position = header.line
    while position < len(lines):
        rest = (lines[index] for index in range(position, len(lines)))
        reader = csv.reader(rest, delimiter=header.delimiter, strict=True, skipinitialspace=True)
        plain = lines[position].rstrip("\n")
        try:
            cells, length = next(reader), reader.line_num
        except csv.Error:
            # Not quoting, then, but a prompt that starts with a quotation, as plain TSV allows.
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
