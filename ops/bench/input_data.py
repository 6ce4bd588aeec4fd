"""The user's prompts and photos, as perf_analyzer's `--input-data`."""

import base64
from typing import Any

from ...client.encoding import encode_inputs
from ...client.errors import InvalidRequestError
from ...client.fields import FIELDS, Values


def to_input_data(inputs: list[Values]) -> dict[str, Any]:
    rows = [{name: _as_json(name, tensor.item()) for name, tensor in encode_inputs(row).items()} for row in inputs]
    # perf_analyzer wants the same inputs in every request, so a row that lacks one says "not given".
    names = [name for name in FIELDS if any(name in row for row in rows)]
    not_given = {name: "" if FIELDS[name].datatype == "BYTES" else -1 for name in names}
    return {"data": [{name: [row.get(name, not_given[name])] for name in names} for row in rows]}


def _as_json(name: str, value: Any) -> Any:
    if FIELDS[name].kind == "photo":
        return value.decode() if value.startswith(b"data:") else base64.b64encode(value).decode()
    try:
        return value.decode() if isinstance(value, bytes) else value
    except UnicodeDecodeError:
        raise InvalidRequestError(f"{name} must be {FIELDS[name].allowed}") from None
