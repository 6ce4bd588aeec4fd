"""Reads one value from a request's tensors, and checks it against its field."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ...client.errors import InvalidRequestError
from ...client.fields import MAX_JSON_DEPTH, Field
from ..images.input_image import InputImage


def read_input(field: Field, raw_value: Any) -> Any:
    """As `read_input_value`, but an image's header is read too, and `extra` becomes a dict."""
    value = read_input_value(field, raw_value)
    if value and field.kind == "image":
        return InputImage(field.name, value)
    if value and field.name == "extra":
        return _read_extra(value)
    return value


def read_input_value(field: Field, raw_value: Any) -> Any:
    """Returns it as a Python value, or None if it stands for an input that is not given. An image stays bytes."""
    if field.datatype == "BYTES":
        if not raw_value:
            return None
        if field.kind == "image":
            return raw_value
        return _read_text(field, raw_value)
    # A float becomes its shortest decimal: as a double, FP32's 0.7 is 0.69999999, which would lose a step.
    number = int(raw_value) if field.kind == "integer" else float(str(np.float32(raw_value)))
    if number == -1:
        return None
    if field.bounds and not field.bounds[0] <= number <= field.bounds[1]:
        raise InvalidRequestError(f"{field.name} must be {field.allowed}, not {number}")
    return number


@contextmanager
def prefix_errors_with_row(row: int) -> Iterator[None]:
    """Makes an InvalidRequestError that is raised in the block say which row it is about."""
    try:
        yield
    except InvalidRequestError as error:
        raise InvalidRequestError(f"row {row}: {error}") from error


def is_nested_too_deeply(json_value: object) -> bool:
    level = [json_value]
    for _ in range(MAX_JSON_DEPTH):
        objects = [value.values() for value in level if isinstance(value, dict)]
        lists = [value for value in level if isinstance(value, list)]
        level = [value for values in (*objects, *lists) for value in values]
    return any(isinstance(value, dict | list) for value in level)


def _read_extra(text: str) -> dict[str, Any]:
    def reject(constant: str) -> None:
        raise ValueError(f"{constant} is not JSON")

    must_be = 'extra must be a JSON object, such as {"style": "ink"}'
    too_deep = InvalidRequestError(f"extra may be nested at most {MAX_JSON_DEPTH} levels deep")
    try:
        # The text may be a whole file, as Notepad saves one.
        extra = json.loads(text.removeprefix("\ufeff"), parse_constant=reject)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise InvalidRequestError(f"{must_be} ({error})") from None
    if not isinstance(extra, dict):
        raise InvalidRequestError(must_be)
    if is_nested_too_deeply(extra):
        raise too_deep
    return extra


def _read_text(field: Field, raw_value: bytes) -> str:
    too_long = InvalidRequestError(f"{field.name} must be {field.allowed}; this one is longer")
    if len(raw_value) > 4 * field.max_characters:
        raise too_long
    try:
        text = raw_value.decode("utf-8")
    except UnicodeDecodeError as error:
        raise InvalidRequestError(
            f"{field.name} must be {field.allowed}; byte {error.start} is not valid UTF-8"
        ) from None
    if len(text) > field.max_characters:
        raise too_long
    if field.choices and text not in field.choices:
        raise InvalidRequestError(f"{field.name} must be {field.allowed}, not {text[:40]!r}")
    return text
