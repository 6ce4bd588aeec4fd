"""Matches a table's columns, or a JSON object's keys, to inputs, and converts their cells to values."""

import re
from functools import lru_cache
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from ...fields import FIELDS, Values
from ..sizes import parse_size

# These are accepted as flags too.
SHORT_NAMES = {"image": "init_image", "mask": "mask_image"}
# Data sets keep their prompts under these names. If there is a `prompt` column too, they are ignored.
CAPTION_NAMES = ("caption", "text")
_ALIASES = {
    **SHORT_NAMES,
    "prompts": "prompt",
    "file_name": "filename",
    "negative": "negative_prompt",
    "guidance": "guidance_scale",
    # These are the names that diffusers and AUTOMATIC1111 use.
    "num_inference_steps": "steps",
    "cfg": "guidance_scale",
    "cfg_scale": "guidance_scale",
    "denoising_strength": "strength",
}
INPUT_NAMES = (*(name for name in FIELDS if name != "previews"), "size", "filename")
# Each of these is one letter away from an input's name, but is a word in its own right.
_NOT_TYPOS = ("hire", "hired", "mark", "side", "site", "speed", "task", "weight")

# File systems allow 255, and a number and a suffix may be added.
_MAX_NAME_BYTES = 240


class Row(NamedTuple):
    """One row of a prompt file as it was written, with a title for each cell."""

    line: int
    titles: tuple[str, ...]
    # A table's cells are text. JSON can also give None, a list and so on.
    cells: list[Any]


def column_name(title: str) -> str:
    """Normalises a title: "Guidance Scale" and "cfg" both become `guidance_scale`."""
    name = re.sub(r"[\s-]+", "_", title.strip().strip('"').lower())
    return _ALIASES.get(name, name)


def intended_input(name: str) -> str | None:
    """Returns the input that `name` misspells by one letter, if there is one."""
    if name in INPUT_NAMES or name in _NOT_TYPOS:
        return None
    for known in (*INPUT_NAMES, *_ALIASES):
        if _is_one_typo(name, known):
            return column_name(known)
    return None


@lru_cache(maxsize=256)
def name_columns(titles: tuple[str, ...]) -> list[str]:
    """Returns each title's input, or its normalised title if it is not an input.

    Raises ValueError for a typo, a missing prompt column, or two columns for one input.
    """
    names = [column_name(title) for title in titles]
    for title, name in zip(titles, names, strict=True):
        if (intended := intended_input(name)) and intended not in names:
            raise ValueError(
                f"{title.strip()!r} is not an input; write {intended}, "
                "or if it is something else, a name less like that"
            )
    if "prompt" not in names:
        names = ["prompt" if name in CAPTION_NAMES else name for name in names]
    if "prompt" not in names:
        raise ValueError("nothing is named prompt, caption or text")
    for name in INPUT_NAMES:
        if names.count(name) > 1:
            duplicates = [title.strip() for title, each in zip(titles, names, strict=True) if each == name]
            first, second = duplicates[:2]
            raise ValueError(f"there are two columns for {name}, {first!r} and {second!r}; remove or rename one")
    return names


def read_row(row: Row, folder: Path) -> tuple[Values, list[str]]:
    """Returns the row's inputs, and its titles that are not inputs. Image paths start from `folder`."""
    values: Values = {}
    unknown = []
    for title, name, cell in zip(row.titles, name_columns(row.titles), row.cells, strict=True):
        if name not in INPUT_NAMES:
            unknown.append(title.strip())
        elif not isinstance(cell, str | None):
            raise ValueError(f"{title} must be one text or number")
        elif cell and cell.strip():
            values.update(_read_cell(name, cell.strip(), folder))
    return values, [title for title in unknown if title]


def _is_one_typo(typed: str, name: str) -> bool:
    """Tells whether one letter is missing, added or wrong, or two neighbouring letters are swapped."""
    while typed and name and typed[0] == name[0]:
        typed, name = typed[1:], name[1:]
    is_swap = typed[:2] == name[:2][::-1] and typed[2:] == name[2:]
    return typed == name[1:] or typed[1:] == name or typed[1:] == name[1:] or is_swap


def _read_cell(name: str, cell: str, folder: Path) -> Values:
    """Returns the input that a cell gives, or both width and height for a `size`."""
    if name == "size":
        width, height = parse_size(cell)
        return {"width": width, "height": height}
    if name == "filename":
        return {name: _read_filename(cell)}
    field = FIELDS[name]
    if field.kind == "integer":
        return {name: _read_integer(name, cell)}
    if field.kind == "number":
        return {name: _read_number(name, cell)}
    if field.kind == "image" and not cell.startswith("data:"):
        return {name: folder / Path(cell).expanduser()}
    if field.choices:
        return {name: cell.lower()}
    return {name: cell}


def _read_filename(cell: str) -> str:
    """Reads a path that stays inside the output folder on any system. Windows' backslashes become slashes."""
    path = PureWindowsPath(cell)
    if path.anchor or ".." in path.parts or not path.name or cell.endswith(("/", "\\")):
        raise ValueError(f"filename must name a file inside the output folder, such as cats/1.png, not {cell[:80]!r}")
    if re.search(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", cell):
        raise ValueError(f"filename must have no tab, line break or other control character, as {cell[:80]!r} has")
    if any(len(part.encode()) > _MAX_NAME_BYTES for part in path.parts):
        raise ValueError(f"filename must be at most {_MAX_NAME_BYTES} bytes long")
    return path.as_posix()


def _read_integer(name: str, cell: str) -> int:
    """Reads a whole number, which a spreadsheet may have given a leading apostrophe or a trailing `.0`."""
    # "1.000" is rejected since it may mean a thousand, and "3.08863E+15" since it has lost a seed's last digits.
    match = re.fullmatch(r"'?([+-]?\d{1,19})(?:[.,]0{1,2})?", cell)
    if not match:
        raise ValueError(f"{name} must be a whole number in plain digits, not {cell!r}; format the column as text")
    return int(match[1])


def _read_number(name: str, cell: str) -> float:
    """Reads a number, which may have a decimal comma or a percent sign."""
    match = re.fullmatch(r"([+-]?(?:\d+[.,]?\d*|[.,]\d+)(?:[eE][+-]?\d+)?)\s*(%?)", cell)
    if not match:
        raise ValueError(f"{name} must be a number, not {cell!r}")
    number = float(match[1].replace(",", "."))
    if match[2]:
        return number / 100
    return number
