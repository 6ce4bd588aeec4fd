"""Reads one value from a request's tensors, and checks it against its field."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ...client.errors import InvalidRequestError
from ...client.fields import Field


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
