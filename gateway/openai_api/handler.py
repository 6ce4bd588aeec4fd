"""Handles a request for images from start to end, and sends them as JSON, as server-sent events or as a file."""

import json
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing
from typing import Any

import pybase64
from pydantic import BaseModel
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Send

from ...client import InvalidRequestError, Result
from ...client.progress import ProgressThrottle
from ...client.schemas import PipelineDescription
from ..context import GatewayContext
from ..errors import as_api_error
from ..http.disconnects import respond_while_connected
from ..http.parsing import Fields, read_fields
from ..http.proxies import public_url
from ..inputs import check_prompt
from ..pictures import Accept, picture_response
from .job_group import ImageCompleted, ImageEvent, ImageProgress, JobGroup
from .links import LinkedImageStore
from .postprocessing import Postprocessor
from .requests import ImageRequest, choose_pipeline, parse_image_request

# OpenAI's `completed` event must have a `usage`, and nothing is billed here.
_NO_USAGE = {
    "input_tokens": 0,
    "output_tokens": 0,
    "total_tokens": 0,
    "input_tokens_details": {"image_tokens": 0, "text_tokens": 0},
}
# Clients skip an event stream's comments. This one keeps a proxy from giving up on the stream.
_KEEP_ALIVE_COMMENT = b": working\n\n"


class ImageResponder:
    """Serves the routes that generate images."""

    def __init__(self, context: GatewayContext, linked_images: LinkedImageStore) -> None:
        self._dispatcher = context.dispatcher
        self._body_limiter = context.body_limiter
        self._linked_images = linked_images

    def respond(self, http_request: Request, schema: type[BaseModel]) -> Response:
        """Returns a response that reads the body as `schema`, generates the images and sends them."""

        async def handle(fields: Fields, send: Send) -> None:
            accept = Accept(http_request.headers.get("accept", ""))
            await self._handle(parse_image_request(fields, schema, accept), http_request, send)

        return respond_while_connected(http_request, self._body_limiter, read_fields, handle)

    async def _handle(self, request: ImageRequest, http_request: Request, send: Send) -> None:
        def check(served: Mapping[str, PipelineDescription]) -> None:
            check_prompt("prompt" in request.inputs[0], served[choose_pipeline(request.model, served)])

        arrival = time.monotonic()
        pipelines = await self._dispatcher.wait_for_pipelines(check)
        pipeline = choose_pipeline(request.model, pipelines)
        request = request.for_pipeline(pipelines[pipeline])
        try:
            async with aclosing(self._generate(request, pipeline, pipelines[pipeline], arrival)) as events:
                if request.is_streamed:
                    await _EventStream(request, pipeline).send_all(events, send)
                    return
                results = {event.index: event.result async for event in events if isinstance(event, ImageCompleted)}
        except InvalidRequestError as error:
            raise request.translate_error(as_api_error(error), pipelines[pipeline]) from error
        if request.wants_bytes:
            response = picture_response(results[0])
        else:
            body = self._json_body([results[index] for index in sorted(results)], pipeline, request, http_request)
            response = Response(body, media_type="application/json")
        await response(http_request.scope, http_request.receive, send)

    async def _generate(
        self, request: ImageRequest, pipeline: str, description: PipelineDescription, arrival: float
    ) -> AsyncGenerator[ImageEvent, None]:
        """Runs the request's jobs, and yields their progress and their postprocessed images."""
        postprocessor = Postprocessor(request, description)
        jobs = JobGroup(self._dispatcher, pipeline, postprocessor.pipeline_inputs(), arrival)
        async with aclosing(jobs.run(with_progress=request.is_streamed)) as events:
            async for event in events:
                if isinstance(event, ImageCompleted):
                    event.result.info["warnings"] += request.warnings
                    event = ImageCompleted(event.index, await postprocessor.process(event.result))
                yield event

    def _json_body(self, results: list[Result], pipeline: str, request: ImageRequest, http_request: Request) -> bytes:
        """Returns the body of a response that is not streamed. It is joined by hand; see `_json_with_image`."""
        head = json.dumps({"created": int(time.time()), **_describe_image(results[0], pipeline)}).encode()
        parts = [head.removesuffix(b"}"), b', "data": [']
        links = self._link_images(results, request.response_format, http_request)
        for index, (result, link) in enumerate(zip(results, links, strict=True)):
            if index > 0:
                parts.append(b", ")
            if link and request.response_format == "url":
                parts.append(json.dumps({**link, "info": result.info}).encode())
            else:
                parts += _json_with_image(link, result)
        return b"".join([*parts, b"]}"])

    def _link_images(
        self, results: list[Result], response_format: str | None, http_request: Request
    ) -> list[dict[str, str]]:
        """Stores the images, and returns each one's `url` field. That is empty for one that gets no link.

        With no `response_format` an image is sent with a link too, since LangChain reads `url` whatever the model.
        """
        # Open WebUI, which calls with aiohttp, would then prefer the link, and it fetches none from a private address.
        is_open_webui = "aiohttp" in http_request.headers.get("user-agent", "")
        if response_format == "b64_json" or (not response_format and is_open_webui):
            return [{} for _ in results]
        store, folder = self._linked_images, f"{public_url(http_request.headers)}/pictures"
        names = [store.add(each.data, each.info["output_format"], bool(response_format)) for each in results]
        # Very large images may not all fit in the store. Those are sent in the response, rather than lost.
        return [{"url": f"{folder}/{name}"} if store.get(name) else {} for name in names]


class _EventStream:
    """Sends one request's progress and images as server-sent events."""

    def __init__(self, request: ImageRequest, pipeline: str) -> None:
        self._type_prefix = "image_edit" if request.is_edit else "image_generation"
        self._wants_progress = request.wants_progress
        self._pipeline = pipeline
        # One throttle watches the progress of all the images together, so that the stream has a single heartbeat.
        self._throttle = ProgressThrottle()
        self._progress_by_image: dict[str, dict[str, Any]] = {}

    async def send_all(self, events: AsyncIterator[ImageEvent], send: Send) -> None:
        # Nothing is sent before the first event, so that a rejection can still have its HTTP status.
        first = await anext(events)
        headers = {"X-Accel-Buffering": "no"}
        response = StreamingResponse(self._encode_all(first, events), 200, headers, "text/event-stream")
        await response.stream_response(send)

    async def _encode_all(self, first: ImageEvent, rest: AsyncIterator[ImageEvent]) -> AsyncIterator[bytes]:
        """Yields the stream's chunks. An error becomes its last event."""
        event: ImageEvent | None = first
        try:
            while event:
                if isinstance(event, ImageCompleted):
                    yield self._encode_image(event)
                elif chunk := self._encode_progress(event):
                    yield chunk
                event = await anext(rest, None)
        except Exception as error:
            yield _encode_event("error", as_api_error(error).body)

    def _encode_image(self, event: ImageCompleted) -> bytes:
        body = {
            "index": event.index,
            "created_at": int(time.time()),
            **_describe_image(event.result, self._pipeline),
            "quality": "auto",
            "usage": _NO_USAGE,
        }
        return _encode_event(f"{self._type_prefix}.completed", body, event.result)

    def _encode_progress(self, event: ImageProgress) -> bytes | None:
        """Returns a progress event, or a comment for a caller who wants none. Returns None if nothing is due."""
        if self._wants_progress:
            # The throttle would take a nested `seconds_left`, which differs every time, for a change.
            self._progress_by_image[str(event.index)] = {**event.progress, "seconds_left": None}
        if not self._throttle.should_send(self._progress_by_image):
            return None
        if not self._wants_progress:
            return _KEEP_ALIVE_COMMENT
        return _encode_event(f"{self._type_prefix}.progress", {"index": event.index, **event.progress})


def _encode_event(event_type: str, body: dict[str, Any], result: Result | None = None) -> bytes:
    body = {"type": event_type, **body}
    data = _json_with_image(body, result) if result else [json.dumps(body).encode()]
    return b"".join([f"event: {event_type}\ndata: ".encode(), *data, b"\n\n"])


def _json_with_image(body: dict[str, Any], result: Result) -> list[bytes]:
    """Returns the JSON of `body` with `info` and `b64_json` added, in parts, so that the image is copied only once.

    Base64 needs no escaping, and `json.dumps` would take milliseconds to find that out.
    """
    head = json.dumps({**body, "info": result.info}).encode()
    return [head.removesuffix(b"}"), b', "b64_json": "', pybase64.b64encode(result.data), b'"}']


def _describe_image(result: Result, pipeline: str) -> dict[str, str]:
    size = f"{result.info['width']}x{result.info['height']}"
    return {"model": pipeline, "size": size, "output_format": result.info["output_format"], "background": "opaque"}
