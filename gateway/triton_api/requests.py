"""Reads the bodies of Triton's HTTP routes into tensors: KServe's JSON, the binary extension, and `generate`."""

import math
import struct
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from starlette.requests import Request
from tritonclient.utils import triton_to_np_dtype

from ...client.fields import FIELDS, JOB_ACTIONS, unknown_input_error
from ...client.transport import Tensors
from ..errors import bad_request
from ..http.bodies import Chunks
from ..http.parsing import Fields, read_json, read_json_and_rest
from ..inputs import object_as_text

# In the binary extension, this header says where the JSON ends, and each BYTES value starts with its length.
JSON_LENGTH_HEADER = "Inference-Header-Content-Length"
LENGTH_PREFIX = struct.Struct("<I")
# This is far above a request's 8 rows, so that Triton is the one to say that there are too many.
_MAX_VALUES = 1024
_INPUTS = {**FIELDS, JOB_ACTIONS.name: JOB_ACTIONS}
# The types that a tensor's values may have in JSON, by the first letter of its datatype, such as BOOL or FP32.
_JSON_TYPES: dict[str, tuple[type, ...]] = {"B": (bool,), "I": (int,), "U": (int,), "F": (int, float)}
_TYPE_NAMES = {str: "a string", list: "an array", dict: "an object", int: "an integer", bool: "true or false"}


@dataclass(frozen=True)
class InferRequest:
    """A parsed request to `/infer`, `/generate` or `/generate_stream`."""

    tensors: Tensors
    request_id: str | None = None
    parameters: Fields = field(default_factory=dict)
    # The outputs that were asked for, each with whether it is to be binary. None means all.
    outputs: dict[str, bool] | None = None

    def is_binary(self, output: str) -> bool:
        if self.outputs:
            return self.outputs[output]
        return self.parameters.get("binary_data_output") is True

    def wants(self, output: str) -> bool:
        return not self.outputs or output in self.outputs


async def read_infer(request: Request, chunks: Chunks) -> InferRequest:
    """Reads the body of `/infer`: JSON, which binary data may follow."""
    head, rest = await read_json_and_rest(chunks, _json_length(request))
    tensors: Tensors = {}
    for given in _get_objects(head, "inputs"):
        name = _get_member(given, "name", str)
        if name in tensors:
            raise bad_request(f"input '{name[:40]}' already exists in request")
        tensors[name], rest = _read_tensor(name, given, rest)
    if rest:
        raise bad_request(f"unexpected additional input data: {len(rest)} bytes belong to no input")
    parameters = _get_member(head, "parameters", dict, {})
    outputs = _read_requested_outputs(head, all_binary=parameters.get("binary_data_output") is True)
    return InferRequest(tensors, _get_member(head, "id", str, "") or None, parameters, outputs or None)


async def read_generate(request: Request, chunks: Chunks) -> InferRequest:
    """Reads the body of `/generate`: one row, whose inputs are the keys. Unlike Triton, it rejects a misspelt key."""
    given = await read_json(chunks)
    request_id = _get_member(given, "id", str, "") or None
    values = {name: value for name, value in _get_member(given, "parameters", dict, {}).items() if name in _INPUTS}
    values |= {name: value for name, value in given.items() if name not in ("id", "parameters", "stream")}
    tensors = {}
    for name, value in values.items():
        if name not in _INPUTS:
            raise unknown_input_error(name)
        tensors[name] = _from_json(name, _INPUTS[name].datatype, [value], [1, 1])
    return InferRequest(tensors, request_id)


def _json_length(request: Request) -> int | None:
    length = request.headers.get(JSON_LENGTH_HEADER)
    if length is None:
        return None
    if not (length.isascii() and length.isdigit() and len(length) < 12):
        raise bad_request(f"{JSON_LENGTH_HEADER} must be a number of bytes")
    return int(length)


def _read_requested_outputs(head: Fields, all_binary: bool) -> dict[str, bool]:
    outputs = {}
    for output in _get_objects(head, "outputs", []):
        name = _get_member(output, "name", str)
        parameters = _get_member(output, "parameters", dict, {})
        outputs[name] = _get_member(parameters, "binary_data", bool, all_binary)
    return outputs


def _read_tensor(name: str, given: Fields, rest: memoryview) -> tuple[np.ndarray, memoryview]:
    """Reads one entry of `inputs`. `rest` is the binary data still unread; it returns the tensor and the new `rest`."""
    datatype, shape = _get_member(given, "datatype", str), _get_member(given, "shape", list)
    if datatype == "BF16" or triton_to_np_dtype(datatype) is None:
        raise bad_request(f"input '{name[:40]}' has the datatype '{datatype[:40]}', which no input here has")
    is_shape = len(shape) <= 8 and all(type(side) is int and 0 <= side <= _MAX_VALUES for side in shape)
    if not is_shape or math.prod(shape) > _MAX_VALUES:
        raise bad_request(f"input '{name[:40]}' must have the shape [rows, 1], with up to 8 rows")
    size = _get_member(_get_member(given, "parameters", dict, {}), "binary_data_size", int, -1)
    if size < 0:
        return _from_json(name, datatype, _get_member(given, "data", list), shape), rest
    try:
        if size > len(rest):
            raise ValueError
        return _from_binary(datatype, rest[:size], math.prod(shape)).reshape(shape), rest[size:]
    except (ValueError, struct.error):
        raise bad_request(f"the binary data of input '{name[:40]}' doesn't match its shape {shape}") from None


def _from_binary(datatype: str, data: memoryview, count: int) -> np.ndarray:
    if datatype != "BYTES":
        return np.frombuffer(bytes(data), triton_to_np_dtype(datatype))
    values, end = [], 0
    for _ in range(count):
        start = end + LENGTH_PREFIX.size
        end = start + LENGTH_PREFIX.unpack_from(data, end)[0]
        values.append(bytes(data[start:end]))
    if end != len(data):
        raise ValueError
    return np.array(values, object)


def _from_json(name: str, datatype: str, data: list[Any], shape: list[int]) -> np.ndarray:
    values = _flatten(data)
    if name == "extra":
        values = [object_as_text(value) for value in values]
    if len(values) != math.prod(shape):
        raise bad_request(
            f"input '{name[:40]}' has {len(values)} values, and its shape {shape} holds {math.prod(shape)}"
        )
    types = (str,) if datatype == "BYTES" else _JSON_TYPES[datatype[0]]
    try:
        if any(type(value) not in types for value in values):
            raise ValueError
        if datatype == "BYTES":
            values = [value.encode("utf-8", "surrogatepass") for value in values]
        with np.errstate(over="ignore"):
            return np.array(values, triton_to_np_dtype(datatype)).reshape(shape)
    except (ValueError, OverflowError):
        raise bad_request(f"input '{name[:40]}' has a value that is not {datatype}") from None


def _flatten(data: list[Any]) -> list[Any]:
    values = []
    for item in data:
        if isinstance(item, list):
            values += _flatten(item)
        else:
            values.append(item)
    return values


def _get_member(parent: Fields, key: str, kind: type, default: Any = None) -> Any:
    """Returns a member of a JSON object, and checks its type. Without a `default`, it is required."""
    value = parent.get(key)
    if value is None and default is not None:
        return default
    if type(value) is not kind:
        raise bad_request(f"Unable to parse '{key}': it must be there, as {_TYPE_NAMES[kind]}")
    return value


def _get_objects(parent: Fields, key: str, default: list[Fields] | None = None) -> list[Fields]:
    """Returns a member that must be an array of objects."""
    objects = _get_member(parent, key, list, default)
    if not all(isinstance(each, dict) for each in objects):
        raise bad_request(f"Unable to parse '{key}': it must hold objects")
    return objects
