"""The user's prompts and photos, as perf_analyzer's `--input-data`."""

import base64
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from ...client.encoding import encode_inputs
from ...client.errors import InvalidRequestError
from ...client.fields import FIELDS, Values
from ..photo_folder import list_photos
from ..prompt_files import read_prompts

T = TypeVar("T")

# perf_analyzer holds them all in memory, and writes each request's again into its export.
MAX_INPUTS = 200
_DEFAULT_PROMPT = "a red circle on a blue background"


def gather_inputs(
    prompt: str | None, prompts: Path | None, photos: Path | None, flags: Values, tell: Callable[[str], None]
) -> list[Values]:
    """Prompts and photos are paired in turn, and the shorter list starts again."""
    texts = [{"prompt": _DEFAULT_PROMPT if prompt is None else prompt}]
    if prompts:
        texts = [entry.values for entry in read_prompts(prompts, lambda warning: tell(f"Warning: {warning}"))]
    pictures = [{"init_image": photo} for photo in list_photos(photos)] if photos else [{}]
    if max(len(texts), len(pictures)) > MAX_INPUTS:
        tell(f"Using {MAX_INPUTS} of the inputs, evenly spread")
    texts, pictures = _thinned(texts), _thinned(pictures)
    rows = range(max(len(texts), len(pictures)))
    inputs = [{**flags, **pictures[row % len(pictures)], **texts[row % len(texts)]} for row in rows]
    # Each is sent many times at once, and perf_analyzer's export can't carry raw bytes.
    return [{**values, "job_id": None, "output_encoding": None} for values in inputs]


def to_input_data(inputs: list[Values]) -> dict[str, Any]:
    rows = [{name: _as_json(name, tensor.item()) for name, tensor in encode_inputs(row).items()} for row in inputs]
    # perf_analyzer wants the same inputs in every request, so a row that lacks one says "not given".
    names = [name for name in FIELDS if any(name in row for row in rows)]
    not_given = {name: "" if FIELDS[name].datatype == "BYTES" else -1 for name in names}
    return {"data": [{name: [row.get(name, not_given[name])] for name in names} for row in rows]}


def _thinned(items: list[T]) -> list[T]:
    count = min(len(items), MAX_INPUTS)
    return [items[index * len(items) // count] for index in range(count)]


def _as_json(name: str, value: Any) -> Any:
    if FIELDS[name].kind == "photo":
        return value.decode() if value.startswith(b"data:") else base64.b64encode(value).decode()
    try:
        return value.decode() if isinstance(value, bytes) else value
    except UnicodeDecodeError:
        raise InvalidRequestError(f"{name} must be {FIELDS[name].allowed}") from None
