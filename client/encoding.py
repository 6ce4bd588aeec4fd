"""Converts Python values to input tensors. It checks their types, and leaves their ranges to the server."""

import io
import json
import numbers
import os
from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageOps

from .errors import InvalidRequestError
from .fields import FIELDS, MAX_IMAGE_BYTES, Field, Values, unknown_input_error

_PNG_MODES = {"1", "L", "LA", "I;16", "P", "RGB", "RGBA"}


def encode_inputs(values: Values) -> dict[str, np.ndarray]:
    if unknown := sorted(values.keys() - FIELDS.keys()):
        raise unknown_input_error(unknown[0])
    return {name: _encode(FIELDS[name], value) for name, value in values.items() if value is not None}


def encode_text(text: str) -> np.ndarray:
    return np.array([[text.encode("utf-8", "surrogatepass")]], dtype=object)


def _encode(field: Field, value: object) -> np.ndarray:
    if field.kind == "image":
        return np.array([[_image_file(field, value)]], dtype=object)
    if field.kind == "text" and isinstance(value, str):
        return encode_text(value)
    if field.name == "extra":
        return encode_text(_as_json(value))
    try:
        if field.kind == "integer" and isinstance(value, numbers.Integral):
            return np.array([[int(value)]], dtype=np.int64)
        if field.kind == "number" and isinstance(value, numbers.Real):
            with np.errstate(over="ignore"):
                return np.array([[float(value)]], dtype=np.float32)
    except OverflowError:
        raise InvalidRequestError(f"{field.name} must be {field.allowed}") from None
    expected = {"text": "str", "integer": "int", "number": "float"}[field.kind]
    raise InvalidRequestError(f"{field.name} must be of type {expected}, not {type(value).__name__}")


def _as_json(extra: object) -> str:
    if not isinstance(extra, Mapping):
        raise InvalidRequestError(f"extra must be a dict, or its JSON as text, not {type(extra).__name__}")
    try:
        return json.dumps(dict(extra), ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"extra must hold only what JSON can: {error}") from None


def _image_file(field: Field, source: object) -> bytes:
    """Returns the bytes to send for a PIL image, a path, a file's bytes or a data URL."""
    if isinstance(source, str) and source.startswith("data:"):
        return source.encode()
    try:
        if isinstance(source, Image.Image):
            return _encode_pil_image(source)
        if isinstance(source, str | os.PathLike):
            with open(source, "rb") as file:
                source = file.read(MAX_IMAGE_BYTES + 1)
            if len(source) > MAX_IMAGE_BYTES:
                raise InvalidRequestError(f"{field.name} must be {field.allowed}; {file.name} is larger")
    except (OSError, ValueError) as error:
        raise InvalidRequestError(f"{field.name} can't be read: {str(error)[:300]}") from error
    if not isinstance(source, bytes | bytearray | memoryview):
        raise InvalidRequestError(f"{field.name} must be a PIL image, a path or bytes, not {type(source).__name__}")
    if not source:
        # The server would read this as "no photo" and draw something unrelated.
        raise InvalidRequestError(f"{field.name} is an empty file")
    return bytes(source)


def _encode_pil_image(image: Image.Image) -> bytes:
    """Saves an image upright, with its colour profile, and lossless unless that would be too large to send."""
    image = ImageOps.exif_transpose(image)
    profile = image.info.get("icc_profile")
    if image.mode not in _PNG_MODES | {"CMYK", "I", "F", "I;16B"}:
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    file = io.BytesIO()
    image.save(file, "PNG" if image.mode in _PNG_MODES else "TIFF", icc_profile=profile, compress_level=1)
    if file.tell() > MAX_IMAGE_BYTES and image.mode in ("L", "RGB", "CMYK", "RGBA"):
        file = io.BytesIO()
        image.save(file, "WEBP" if image.mode == "RGBA" else "JPEG", icc_profile=profile or b"", quality=95)
    return file.getvalue()
