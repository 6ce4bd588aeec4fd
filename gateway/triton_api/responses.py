"""Writes the responses of Triton's HTTP routes: KServe's JSON, the binary extension, and `generate`'s events."""

import json
from collections.abc import AsyncIterator

from starlette.responses import Response, StreamingResponse
from starlette.types import Send

from ...client import PipelineNotFoundError, SdtritonError
from ...client.transport import Tensors
from ..errors import ApiError
from .errors import as_triton_error
from .requests import JSON_LENGTH_HEADER, LENGTH_PREFIX, InferRequest

_COMPACT = (",", ":")


def infer_response(model: str, request: InferRequest, tensors: Tensors) -> Response:
    """Returns the response of `/infer`: JSON, followed by the outputs that were asked for as binary data."""
    outputs, binary_parts = [], []
    for name in request.outputs or tensors:
        values = tensors[name].flatten().tolist()
        # Every output of the public models is BYTES.
        output = {"name": name, "datatype": "BYTES", "shape": list(tensors[name].shape)}
        if request.is_binary(name):
            parts = []
            for value in values:
                parts += [LENGTH_PREFIX.pack(len(value)), value]
            outputs.append({**output, "parameters": {"binary_data_size": sum(map(len, parts))}})
            binary_parts += parts
        else:
            outputs.append({**output, "data": [value.decode() for value in values]})
    head = json.dumps({**_common_fields(model, request), "outputs": outputs}, separators=_COMPACT).encode()
    if not binary_parts:
        return Response(head, media_type="application/json")
    headers = {JSON_LENGTH_HEADER: str(len(head))}
    return Response(b"".join([head, *binary_parts]), 200, headers, "application/octet-stream")


def generate_body(model: str, request: InferRequest, outputs: dict[str, bytes]) -> str:
    """Returns the JSON of a response of `/generate`, or of one event of `/generate_stream`."""
    texts = {name: output.decode() for name, output in outputs.items()}
    return json.dumps({**_common_fields(model, request), **texts}, separators=_COMPACT)


async def send_events(
    model: str, request: InferRequest, responses: AsyncIterator[dict[str, bytes]], send: Send
) -> None:
    """Sends each of a model's responses as a server-sent event.

    An error is an event too. As in Triton, one that comes first makes the status 400, but for an unknown model.
    """

    async def next_event() -> tuple[str | None, bool]:
        """Returns the event, or None after the last one, and whether it is an error."""
        try:
            outputs = await anext(responses, None)
        except PipelineNotFoundError:
            raise
        except (ApiError, SdtritonError) as error:
            # A key's limits are checked before anything is sent, and Triton has no such errors to imitate.
            if isinstance(error, ApiError) and as_triton_error(error).status in (403, 429):
                raise
            return f"data: {json.dumps(as_triton_error(error).body())}\n\n", True
        if outputs is None:
            return None, False
        return f"data: {generate_body(model, request, outputs)}\n\n", False

    async def events_from(event: str | None) -> AsyncIterator[str]:
        while event:
            yield event
            event, _ = await next_event()

    first, is_error = await next_event()
    status = 400 if is_error else 200
    headers = {"X-Accel-Buffering": "no"}
    await StreamingResponse(events_from(first), status, headers, "text/event-stream").stream_response(send)


def _common_fields(model: str, request: InferRequest) -> dict[str, str]:
    fields = {"model_name": model, "model_version": "1"}
    if request.request_id:
        return {"id": request.request_id, **fields}
    return fields
