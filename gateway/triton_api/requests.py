"""Between tensors and the bodies of Triton's HTTP routes: KServe's JSON, the binary extension, and `generate`."""

import json
import math
import struct
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from starlette.requests import Request
from starlette.responses import Response
from tritonclient.utils import triton_to_np_dtype

from ...client.fields import FIELDS, JOB_ACTIONS, unknown_input_error
from ...client.transport import Tensors
from ..errors import invalid
from ..http.bodies import Chunks
from ..http.parsing import Fields, read_json, read_json_and_rest

_HEADER_LENGTH = "Inference-Header-Content-Length"
# Far above a request's 8 rows, so that Triton is the one to say that there are too many.
_MOST_VALUES = 1024
_LENGTH = struct.Struct("<I")
_INPUTS = {**FIELDS, JOB_ACTIONS.name: JOB_ACTIONS}
# By the first letter of a datatype, what its values may be in JSON.
_JSON_TYPES: dict[str, tuple[type, ...]] = {"B": (bool,), "I": (int,), "U": (int,), "F": (int, float)}


@dataclass(frozen=True)
class Inference:
    tensors: Tensors
    request_id: str | None = None
    parameters: Fields = field(default_factory=dict)
    # Those that are wanted, each with whether it is to be binary. None means all.
    outputs: dict[str, bool] | None = None

    def is_binary(self, output: str) -> bool:
        return self.outputs[output] if self.outputs else self.parameters.get("binary_data_output") is True

    def wants(self, output: str) -> bool:
        return not self.outputs or output in self.outputs


async def read_infer(request: Request, chunks: Chunks) -> Inference:
    length = request.headers.get(_HEADER_LENGTH)
    if length is not None and not (length.isascii() and length.isdigit() and len(length) < 12):
        raise invalid(f"{_HEADER_LENGTH} must be a number of bytes")
    head, rest = await read_json_and_rest(chunks, None if length is None else int(length))
    tensors: Tensors = {}
    for given in _objects_in(head, "inputs"):
        name = _part_of(given, "name", str)
        if name in tensors:
            raise invalid(f"input '{name[:40]}' already exists in request")
        tensors[name], rest = _read_tensor(name, given, rest)
    if rest:
        raise invalid(f"unexpected additional input data: {len(rest)} bytes belong to no input")
    parameters = _part_of(head, "parameters", dict, {})
    all_binary = parameters.get("binary_data_output") is True
    outputs = {
        _part_of(each, "name", str): _part_of(_part_of(each, "parameters", dict, {}), "binary_data", bool, all_binary)
        for each in _objects_in(head, "outputs", [])
    }
    return Inference(tensors, _part_of(head, "id", str, "") or None, parameters, outputs or None)


async def read_generate(request: Request, chunks: Chunks) -> Inference:
    """One row, whose inputs are the object's keys. Triton would pass over a key that is misspelt."""
    given = await read_json(chunks)
    request_id = _part_of(given, "id", str, "") or None
    values = {name: value for name, value in _part_of(given, "parameters", dict, {}).items() if name in _INPUTS}
    values |= {name: value for name, value in given.items() if name not in ("id", "parameters", "stream")}
    tensors = {}
    for name, value in values.items():
        if name not in _INPUTS:
            raise unknown_input_error(name)
        tensors[name] = _from_json(name, _INPUTS[name].datatype, [value], [1, 1])
    return Inference(tensors, request_id)


def infer_response(model: str, inference: Inference, tensors: Tensors) -> Response:
    """Every output of these models is BYTES."""
    outputs, binary = [], []
    for name in inference.outputs or tensors:
        cells = tensors[name].flatten().tolist()
        output = {"name": name, "datatype": "BYTES", "shape": list(tensors[name].shape)}
        if inference.is_binary(name):
            parts = [part for cell in cells for part in (_LENGTH.pack(len(cell)), cell)]
            outputs.append({**output, "parameters": {"binary_data_size": sum(map(len, parts))}})
            binary += parts
        else:
            outputs.append({**output, "data": [cell.decode() for cell in cells]})
    head = json.dumps({**_identify(model, inference), "outputs": outputs}, separators=(",", ":")).encode()
    if not binary:
        return Response(head, media_type="application/json")
    return Response(b"".join([head, *binary]), 200, {_HEADER_LENGTH: str(len(head))}, "application/octet-stream")


def generate_body(model: str, inference: Inference, outputs: dict[str, bytes]) -> str:
    texts = {name: output.decode() for name, output in outputs.items()}
    return json.dumps({**_identify(model, inference), **texts}, separators=(",", ":"))


def _identify(model: str, inference: Inference) -> Fields:
    named = {"model_name": model, "model_version": "1"}
    return {"id": inference.request_id, **named} if inference.request_id else named


def _read_tensor(name: str, given: Fields, rest: memoryview) -> tuple[np.ndarray, memoryview]:
    """`rest` is the binary data that no earlier input has taken. Returns what this one leaves of it, too."""
    datatype, shape = _part_of(given, "datatype", str), _part_of(given, "shape", list)
    if datatype == "BF16" or triton_to_np_dtype(datatype) is None:
        raise invalid(f"input '{name[:40]}' has the datatype '{datatype[:40]}', which no input here has")
    is_shape = len(shape) <= 8 and all(type(side) is int and 0 <= side <= _MOST_VALUES for side in shape)
    if not is_shape or math.prod(shape) > _MOST_VALUES:
        raise invalid(f"input '{name[:40]}' must have the shape [rows, 1], with up to 8 rows")
    size = _part_of(_part_of(given, "parameters", dict, {}), "binary_data_size", int, -1)
    if size < 0:
        return _from_json(name, datatype, _part_of(given, "data", list), shape), rest
    try:
        if size > len(rest):
            raise ValueError
        return _from_binary(datatype, rest[:size], math.prod(shape)).reshape(shape), rest[size:]
    except (ValueError, struct.error):
        raise invalid(f"the binary data of input '{name[:40]}' doesn't match its shape {shape}") from None


def _from_binary(datatype: str, data: memoryview, count: int) -> np.ndarray:
    if datatype != "BYTES":
        return np.frombuffer(bytes(data), triton_to_np_dtype(datatype))
    cells, end = [], 0
    for _ in range(count):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(data, end)[0]
        cells.append(bytes(data[start:end]))
    if end != len(data):
        raise ValueError
    return np.array(cells, object)


def _from_json(name: str, datatype: str, data: list[Any], shape: list[int]) -> np.ndarray:
    values = _flatten(data)
    if len(values) != math.prod(shape):
        raise invalid(f"input '{name[:40]}' has {len(values)} values, and its shape {shape} holds {math.prod(shape)}")
    types = (str,) if datatype == "BYTES" else _JSON_TYPES[datatype[0]]
    try:
        if any(type(value) not in types for value in values):
            raise ValueError
        if datatype == "BYTES":
            values = [value.encode("utf-8", "surrogatepass") for value in values]
        with np.errstate(over="ignore"):
            return np.array(values, triton_to_np_dtype(datatype)).reshape(shape)
    except (ValueError, OverflowError):
        raise invalid(f"input '{name[:40]}' has a value that is not {datatype}") from None


def _flatten(data: list[Any]) -> list[Any]:
    return [value for each in data for value in (_flatten(each) if isinstance(each, list) else [each])]


def _part_of(parent: Fields, key: str, kind: type, default: Any = None) -> Any:
    value = parent.get(key)
    if value is None and default is not None:
        return default
    if type(value) is not kind:
        words = {str: "a string", list: "an array", dict: "an object", int: "an integer", bool: "true or false"}
        raise invalid(f"Unable to parse '{key}': it must be there, as {words[kind]}")
    return value


def _objects_in(parent: Fields, key: str, default: list[Fields] | None = None) -> list[Fields]:
    objects = _part_of(parent, key, list, default)
    if not all(isinstance(each, dict) for each in objects):
        raise invalid(f"Unable to parse '{key}': it must hold objects")
    return objects
