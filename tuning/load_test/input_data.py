"""The user's prompts and photos, as perf_analyzer's `--input-data`."""

import base64
import io
from functools import cache
from typing import Any

from PIL import Image

from ...client.encoding import encode_inputs
from ...client.errors import InvalidRequestError
from ...client.fields import FIELDS, Values

_LONGEST_BLANK_SIDE = 4096
_USUAL_SIZE = (512, 512)


def to_input_data(inputs: list[Values]) -> dict[str, Any]:
    rows = [{name: _as_json(name, tensor.item()) for name, tensor in encode_inputs(row).items()} for row in inputs]
    # perf_analyzer wants the same inputs in every request, so a row that lacks one says "not given".
    names = [name for name in FIELDS if any(name in row for row in rows)]
    not_given = {name: "" if FIELDS[name].datatype == "BYTES" else -1 for name in names}
    return {"data": [{name: [row.get(name, not_given[name])] for name in names} for row in rows]}


def with_blank_photos(input_data: dict[str, Any]) -> dict[str, Any]:
    """Each photo becomes a white one of its size, which is as much work for the device."""
    rows = [dict(row) for row in input_data["data"]]
    for row in rows:
        for name, (value,) in row.items():
            if FIELDS[name].kind == "image" and value:
                row[name] = [_blank_photo(_size_of(name, value))]
        # Read by its alpha, a white mask would repaint nothing.
        row.pop("mask_format", None)
    return {"data": rows}


def _size_of(name: str, photo: str) -> tuple[int, int]:
    from ...pipeline.images.input_image import InputImage

    try:
        width, height = InputImage(name, photo.encode()).upright_size
    except InvalidRequestError:
        # The server may read what can't be read here, such as HEIC.
        return _USUAL_SIZE
    scale = min(1, _LONGEST_BLANK_SIDE / max(width, height))
    return max(1, round(width * scale)), max(1, round(height * scale))


@cache
def _blank_photo(size: tuple[int, int]) -> str:
    file = io.BytesIO()
    Image.new("1", size, "white").save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


def _as_json(name: str, value: Any) -> Any:
    if FIELDS[name].kind == "image":
        return value.decode() if value.startswith(b"data:") else base64.b64encode(value).decode()
    try:
        return value.decode() if isinstance(value, bytes) else value
    except UnicodeDecodeError:
        raise InvalidRequestError(f"{name} must be {FIELDS[name].allowed}") from None
