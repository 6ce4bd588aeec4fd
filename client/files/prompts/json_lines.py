"""Reads prompts from JSON Lines or a JSON list. Each item is an object whose keys name inputs, or just a prompt."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from ...errors import InvalidRequestError
from .columns import Row, column_name

# Numbers stay as text, so that they are read by the same rules as a table's cells.
# An object becomes a tuple of pairs, so that a key that is given twice can be reported.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str, object_pairs_hook=tuple)
_NEXT_ITEM = re.compile(r"[^\s,]")


def read_json_rows(path: Path, text: str) -> Iterator[Row]:
    """Yields a row for each item, with the line that it starts on."""
    # A list's brackets are dropped and its items are read one by one, so that each has its line number.
    if whole_list := re.fullmatch(r"(\s*)\[(.*)\]\s*", text, re.DOTALL):
        text = whole_list[1] + whole_list[2]
    line, start, end = 1, 0, 0
    while found := _NEXT_ITEM.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            item, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise InvalidRequestError(
                f"{path}, line {line}: this is not JSON ({error.msg}: line {error.lineno}, column {error.colno})"
            ) from None
        except RecursionError:
            raise InvalidRequestError(f"{path}, line {line}: this is nested too deeply") from None
        if isinstance(item, tuple):
            cells = [_read_cell(key, value, text[start:end]) for key, value in item]
            yield Row(line, tuple(key for key, _ in item), cells)
        elif text[start] == '"':
            yield Row(line, ("prompt",), [item])
        else:
            raise InvalidRequestError(f'{path}, line {line}: write an object, such as {{"prompt": "a red circle"}}')


def _read_cell(key: str, value: object, item_text: str) -> object:
    """`extra` may be an object. That is read again, since its numbers must stay numbers, and becomes JSON text."""
    if isinstance(value, tuple) and column_name(key) == "extra":
        return json.dumps(json.loads(item_text)[key], ensure_ascii=False)
    return value
