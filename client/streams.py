"""Reads the responses of a model that streams, over gRPC or HTTP. Each failure is an InferenceServerException."""

import base64
import json
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

import numpy as np
from tritonclient.utils import InferenceServerException

from .address import Address
from .fields import FIELDS
from .reason_codes import parse_error

# One row's outputs, by name.
Outputs = dict[str, bytes]

_FILE_OUTPUTS = ("image", "preview")


async def grpc_responses(
    triton: Any, request: dict[str, Any], headers: dict[str, str]
) -> AsyncGenerator[Outputs, None]:
    """`request` has the arguments of tritonclient's `infer`. Closing the generator cancels the request."""

    async def one_request() -> AsyncIterator[dict[str, Any]]:
        yield request

    import grpc

    # Triton's header `triton_grpc_error` would bring an error's status too, but has it log an internal fault for each.
    responses = triton.stream_infer(one_request(), headers=headers)
    try:
        async for answer, error in responses:
            if error:
                raise InferenceServerException(error.message(), _status_of(error.message()))
            yield {output.name: answer.as_numpy(output.name)[0, 0] for output in answer.get_response().outputs}
    except grpc.aio.AioRpcError as error:
        raise InferenceServerException(error.details(), str(error.code())) from error
    finally:
        responses.cancel()


async def http_responses(
    address: Address, model: str, tensors: dict[str, np.ndarray], parameters: dict[str, Any], headers: dict[str, str]
) -> AsyncGenerator[Outputs, None]:
    """Calls `generate_stream`, which tritonclient can't. It carries only JSON, so files travel as base64."""
    import aiohttp

    values = {name: _as_json(name, tensor.item()) for name, tensor in tensors.items()}
    wants_binary = values.pop("output_encoding", None) == "binary"
    url = f"{'https' if address.tls else 'http'}://{address.target}/v2/models/{model}/generate_stream"
    async with (
        aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout()) as session,
        session.post(url, json={**values, "parameters": parameters}) as response,
    ):
        if response.content_type != "text/event-stream":
            raise InferenceServerException(_error_text(await response.text(errors="replace")), str(response.status))
        async for line in _lines(response.content):
            if not line.startswith(b"data:"):
                continue
            event = json.loads(line.removeprefix(b"data:"))
            if "error" in event:
                raise InferenceServerException(event["error"], _status_of(event["error"]))
            outputs = {name: text.encode() for name, text in event.items() if not name.startswith("model_")}
            if wants_binary:
                outputs |= {name: base64.b64decode(outputs[name]) for name in _FILE_OUTPUTS if name in outputs}
            yield outputs


async def _lines(content: Any) -> AsyncIterator[bytes]:
    """aiohttp's own lines can't be as long as an image."""
    parts: list[bytes] = []
    async for chunk in content.iter_any():
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            yield b"".join([*parts, end])
            parts = []
        parts.append(rest)


def _as_json(name: str, value: object) -> object:
    if not isinstance(value, bytes):
        return value
    # An image in ASCII is base64 already.
    if FIELDS[name].kind == "image" and not value.isascii():
        value = base64.b64encode(value)
    return value.decode(errors="surrogatepass")


def _error_text(body: str) -> str:
    try:
        return str(json.loads(body)["error"])
    except (ValueError, KeyError, TypeError):
        return body[:300]


def _status_of(message: str) -> str:
    """An error in a stream has only its text. That of an invalid request starts with its row, or with an input."""
    if parse_error(message):
        return "503"
    return "400" if message.partition(" ")[0] in ("row", *FIELDS) else "500"
