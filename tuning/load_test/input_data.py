"""Converts a workload to the JSON that perf_analyzer reads with `--input-data`."""

import base64
import io
from functools import cache
from typing import Any

from PIL import Image

from ...client.encoding import encode_inputs
from ...client.errors import InvalidRequestError
from ...client.fields import FIELDS, Values

_MAX_BLANK_SIDE = 4096
_FALLBACK_SIZE = (512, 512)


def to_input_data(workload: list[Values]) -> dict[str, Any]:
    """Returns perf_analyzer's JSON. It needs the same inputs in every request, so gaps are filled with "not given"."""
    rows = [_encode_row(values) for values in workload]
    names = [name for name in FIELDS if any(name in row for row in rows)]
    return {"data": [{name: [row.get(name, _not_given(name))] for name in names} for row in rows]}


def with_blank_images(input_data: dict[str, Any]) -> dict[str, Any]:
    """Returns a copy in which each input image is a white one of the same size, which is as much work to process."""
    rows = [dict(row) for row in input_data["data"]]
    for row in rows:
        for name, (value,) in row.items():
            if FIELDS[name].kind == "image" and value:
                row[name] = [_blank_image(_blank_size(name, value))]
        # If the white mask were read by its alpha channel, it would repaint nothing.
        row.pop("mask_format", None)
    return {"data": rows}


def _encode_row(values: Values) -> dict[str, Any]:
    return {name: _to_json_value(name, tensor.item()) for name, tensor in encode_inputs(values).items()}


def _not_given(name: str) -> str | int:
    """Returns the value that the server reads as "this input was not given"."""
    return "" if FIELDS[name].datatype == "BYTES" else -1


def _to_json_value(name: str, value: Any) -> Any:
    if not isinstance(value, bytes):
        return value
    if FIELDS[name].kind == "image" and not value.startswith(b"data:"):
        return base64.b64encode(value).decode()
    try:
        return value.decode()
    except UnicodeDecodeError:
        raise InvalidRequestError(f"{name} must be {FIELDS[name].allowed}") from None


def _blank_size(name: str, encoded_image: str) -> tuple[int, int]:
    """Returns the image's size after EXIF rotation, scaled down if it is huge."""
    from ...pipeline.images.input_image import InputImage

    try:
        width, height = InputImage(name, encoded_image.encode()).upright_size
    except InvalidRequestError:
        # The server may be able to read a format that the plain client can't, such as HEIC.
        return _FALLBACK_SIZE
    scale = min(1, _MAX_BLANK_SIDE / max(width, height))
    return max(1, round(width * scale)), max(1, round(height * scale))


@cache
def _blank_image(size: tuple[int, int]) -> str:
    file = io.BytesIO()
    Image.new("1", size, "white").save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()
