"""Reads `--prompts FILE`: a prompt a line, or a table with a header, as Excel or Notepad saves them."""

import codecs
import csv
import io
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..client.errors import InvalidRequestError
from ..client.fields import FIELDS, Values
from .options import parse_size

MAX_FILE_BYTES = 64 * 2**20
SHORT_NAMES = {"image": "init_image", "mask": "mask_image"}
_COLUMN_ALIASES = {**SHORT_NAMES, "prompts": "prompt", "negative": "negative_prompt", "guidance": "guidance_scale"}
# Room for a title and notes above the header.
_HEADER_WITHIN_LINES = 10
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class Entry(NamedTuple):
    line: int
    values: Values


class _Header(NamedTuple):
    line: int
    delimiter: str
    titles: list[str]


def read_prompts(path: Path, warn: Callable[[str], None]) -> list[Entry]:
    lines = io.StringIO(_read_text(path, warn), newline=None).readlines()
    # A list that was copied from a chat may still have its code fence.
    lines = ["" if re.fullmatch(r"```\w*\s*", line) else line for line in lines]
    is_table = path.suffix.lower() in (".csv", ".tsv")
    if header := _find_header(lines, is_table):
        entries = list(_read_table(path, lines, header, warn))
    elif is_table and any(map(str.strip, lines)):
        raise InvalidRequestError(f"{path} has no column named prompt; add a header, or name a plain list .txt")
    else:
        entries = [Entry(number, {"prompt": line.strip()}) for number, line in enumerate(lines, 1) if line.strip()]
    if not entries:
        raise InvalidRequestError(f"{path} holds no prompts")
    return entries


def _read_text(path: Path, warn: Callable[[str], None]) -> str:
    with path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise InvalidRequestError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MB; split it")
    not_text = InvalidRequestError(f"{path} is not text in a known encoding; save it as CSV UTF-8, or as UTF-8 text")
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS.items() if content.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and (b"\0" in content or content.startswith(b"PK\x03\x04")):
        raise not_text
    try:
        return content.decode(encoding).rstrip("\x1a")
    except UnicodeDecodeError:
        if encoding != "utf-8-sig":
            raise not_text from None
    try:
        text = content.decode("cp1252")
    except UnicodeDecodeError:
        raise not_text from None
    warn(f"{path} is not UTF-8, and was read as Windows-1252 (Western European)")
    return text


def _column_name(title: str) -> str:
    name = re.sub(r"[\s-]+", "_", title.strip().strip('"').lower())
    return _COLUMN_ALIASES.get(name, name)


def _find_header(lines: list[str], is_table: bool) -> _Header | None:
    filled = [(number, line) for number, line in enumerate(lines[:100], 1) if line.strip()]
    # In a .txt, only a first line can be a header: further down, "prompt" is just a word.
    for number, line in filled[: _HEADER_WITHIN_LINES if is_table else 1]:
        for delimiter in ",\t;|":
            titles = next(csv.reader([line[:10_000].rstrip("\n")], delimiter=delimiter, skipinitialspace=True))
            if "prompt" in map(_column_name, titles):
                return _Header(number, delimiter, titles)
    return None


def _read_table(path: Path, lines: list[str], header: _Header, warn: Callable[[str], None]) -> Iterator[Entry]:
    names = [_column_name(title) for title in header.titles]
    known = [name for name in names if name in FIELDS or name == "size"]
    if repeated := [name for name in known if known.count(name) > 1]:
        raise InvalidRequestError(f"{path} has two columns for {repeated[0]}; remove one")
    if ignored := [
        title.strip() for title, name in zip(header.titles, names, strict=True) if name and name not in known
    ]:
        warn(f"{path} has columns that are not inputs, and they are ignored: {', '.join(ignored)}")
    for line, cells in _split_rows(path, lines, header):
        if any(map(str.strip, cells[len(names) :])):
            raise InvalidRequestError(
                f"{path}, line {line}: more cells than the header has; put quotes around text that holds a "
                f"{header.delimiter!r}"
            )
        row = {name: cell.strip() for name, cell in zip(names, cells, strict=False) if name in known and cell.strip()}
        if not row or [_column_name(cell) for cell in cells] == names:
            continue
        values: Values = {"prompt": ""}
        for name, cell in row.items():
            try:
                values.update(_read_cell(name, cell, path.parent))
            except ValueError as error:
                raise InvalidRequestError(f"{path}, line {line}: {error}") from None
        if "prompt" not in row:
            warn(f"{path}, line {line}: the prompt is empty")
        yield Entry(line, values)


def _split_rows(path: Path, lines: list[str], header: _Header) -> Iterator[tuple[int, list[str]]]:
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


def _read_cell(name: str, cell: str, folder: Path) -> dict[str, Any]:
    if name == "size":
        return dict(zip(("width", "height"), parse_size(cell), strict=True))
    field = FIELDS[name]
    if field.kind == "photo":
        return {name: cell if cell.startswith("data:") else folder / Path(cell).expanduser()}
    if field.kind == "text":
        return {name: cell.lower() if field.choices else cell}
    if field.kind == "integer":
        # "1.000" may be a thousand, and "3.08863E+15" has lost a seed's last digits.
        if match := re.fullmatch(r"'?([+-]?\d{1,19})(?:[.,]0{1,2})?", cell):
            return {name: int(match[1])}
        raise ValueError(f"{name} must be a whole number in plain digits, not {cell!r}; format the column as text")
    if match := re.fullmatch(r"([+-]?(?:\d+[.,]?\d*|[.,]\d+)(?:[eE][+-]?\d+)?)\s*(%?)", cell):
        return {name: float(match[1].replace(",", ".")) / (100 if match[2] else 1)}
    raise ValueError(f"{name} must be a number, not {cell!r}")
