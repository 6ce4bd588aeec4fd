"""Which input a column or a JSON key is for, and what its cells mean."""

import re
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from ...fields import FIELDS, Values
from ..sizes import parse_size

SHORT_NAMES = {"image": "init_image", "mask": "mask_image"}
# Data sets keep their prompts under these. Beside a `prompt` column, they are something else.
CAPTION_NAMES = ("caption", "text")
_ALIASES = {
    **SHORT_NAMES,
    "prompts": "prompt",
    "negative": "negative_prompt",
    "guidance": "guidance_scale",
    # As diffusers and AUTOMATIC1111 call them.
    "num_inference_steps": "steps",
    "cfg": "guidance_scale",
    "cfg_scale": "guidance_scale",
    "denoising_strength": "strength",
}
INPUT_NAMES = (*FIELDS, "size")
# One letter from an input's name, but words in their own right.
_NOT_SLIPS = ("mark", "side", "site", "speed", "task", "weight")


class Row(NamedTuple):
    line: int
    titles: tuple[str, ...]
    # Text, or from JSON also None, a list and so on.
    cells: list[Any]


def column_name(title: str) -> str:
    name = re.sub(r"[\s-]+", "_", title.strip().strip('"').lower())
    return _ALIASES.get(name, name)


def meant_input(name: str) -> str | None:
    """The input that `name` misspells by one letter."""
    if name in INPUT_NAMES or name in _NOT_SLIPS:
        return None
    return next((column_name(known) for known in (*INPUT_NAMES, *_ALIASES) if _is_one_slip(name, known)), None)


@lru_cache(maxsize=256)
def name_columns(titles: tuple[str, ...]) -> list[str]:
    """Each title's input, or else the title in lower case."""
    names = [column_name(title) for title in titles]
    for title, name in zip(titles, names, strict=True):
        if (meant := meant_input(name)) and meant not in names:
            raise ValueError(
                f"{title.strip()!r} is not an input; write {meant}, or if it is something else, a name less like that"
            )
    if "prompt" not in names:
        names = ["prompt" if name in CAPTION_NAMES else name for name in names]
    if "prompt" not in names:
        raise ValueError("nothing is named prompt, caption or text")
    for name in INPUT_NAMES:
        if names.count(name) > 1:
            first, second, *_ = (title.strip() for title, each in zip(titles, names, strict=True) if each == name)
            raise ValueError(f"there are two columns for {name}, {first!r} and {second!r}; remove or rename one")
    return names


def read_row(row: Row, folder: Path) -> tuple[Values, list[str]]:
    """The inputs that the row gives, and its titles that are not inputs."""
    values: Values = {}
    unknown = []
    for title, name, cell in zip(row.titles, name_columns(row.titles), row.cells, strict=True):
        if name not in INPUT_NAMES:
            unknown.append(title.strip())
        elif not isinstance(cell, str | None):
            raise ValueError(f"{title} must be one text or number")
        elif cell and cell.strip():
            values.update(_read_cell(name, cell.strip(), folder))
    return values, list(filter(None, unknown))


def _is_one_slip(typed: str, name: str) -> bool:
    """A letter is missing, added or wrong, or two neighbours have changed places."""
    while typed and name and typed[0] == name[0]:
        typed, name = typed[1:], name[1:]
    is_swap = typed[:2] == name[:2][::-1] and typed[2:] == name[2:]
    return typed == name[1:] or typed[1:] == name or typed[1:] == name[1:] or is_swap


def _read_cell(name: str, cell: str, folder: Path) -> dict[str, Any]:
    if name == "size":
        return dict(zip(("width", "height"), parse_size(cell), strict=True))
    field = FIELDS[name]
    if field.kind == "image":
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
