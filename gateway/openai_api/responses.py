"""Answers an order, whole or as server-sent events, for as long as its caller is there."""

import json
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Any

import pybase64
from pydantic import BaseModel
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Send

from ...client import InvalidRequestError, Result
from ..errors import as_api_error
from ..http.bodies import Bodies
from ..http.disconnects import answer_unless_hung_up
from ..http.parsing import Fields, read_fields
from ..http.proxies import public_url
from ..replicas import Replicas
from .generation import News, draw
from .links import Links
from .postprocessing import Finishing
from .requests import Order, choose_pipeline, read_order

# Progress is sent when it changes, and something this often besides, so that no proxy gives up.
_HEARTBEAT_SECONDS = 1
# OpenAI's event must have this, and nothing is billed here.
_NO_USAGE = {
    **dict.fromkeys(("input_tokens", "output_tokens", "total_tokens"), 0),
    "input_tokens_details": {"image_tokens": 0, "text_tokens": 0},
}


class Answers:
    def __init__(self, replicas: Replicas, bodies: Bodies, links: Links) -> None:
        self._replicas, self._bodies, self._links = replicas, bodies, links

    def to(self, request: Request, shape: type[BaseModel]) -> Response:
        async def answer(fields: Fields, send: Send) -> None:
            await self._carry_out(read_order(fields, shape), request, send)

        return answer_unless_hung_up(request, self._bodies, read_fields, answer)

    async def _carry_out(self, order: Order, request: Request, send: Send) -> None:
        arrival = time.monotonic()
        pipelines = await self._replicas.wait_for_pipelines(lambda served: choose_pipeline(order.model, served))
        name = choose_pipeline(order.model, pipelines)
        try:
            async with aclosing(self._draw(order, name, pipelines[name], arrival)) as news:
                if order.is_streamed:
                    # A refusal needs its status, so nothing is sent until there is news.
                    events = _as_events(order, name, await anext(news), news)
                    headers = {"X-Accel-Buffering": "no"}
                    await StreamingResponse(events, 200, headers, "text/event-stream").stream_response(send)
                    return
                results = {number: result async for number, result in news if isinstance(result, Result)}
        except InvalidRequestError as error:
            raise order.in_its_words(as_api_error(error), pipelines[name]) from error
        head = json.dumps({"created": int(time.time()), **_describe(results[0], name)}).encode()
        parts = [head[:-1], b', "data": [']
        for number in sorted(results):
            parts += [b", " * bool(number), *self._as_picture(results[number], order, request)]
        body = b"".join([*parts, b"]}"])
        await Response(body, media_type="application/json")(request.scope, request.receive, send)

    async def _draw(self, order: Order, name: str, details: Fields, arrival: float) -> AsyncGenerator[News, None]:
        finishing = Finishing.plan(order, details)
        async with aclosing(draw(self._replicas, name, finishing.inputs, arrival, order.is_streamed)) as news:
            async for number, item in news:
                if isinstance(item, Result):
                    item.info["warnings"] += order.warnings
                    item = await finishing.finish(item)
                yield number, item

    def _as_picture(self, result: Result, order: Order, request: Request) -> list[bytes]:
        """With no format named it has both, since LangChain reads `url` whatever the model."""
        # Open WebUI, which calls with aiohttp, would then prefer the link, and it fetches none from a private address.
        is_open_webui = "aiohttp" in request.headers.get("user-agent", "")
        if order.response_format == "b64_json" or (not order.response_format and is_open_webui):
            return _with_file({}, result)
        name = self._links.keep(result.data, result.info["output_format"], was_asked_for=bool(order.response_format))
        link = {"url": f"{public_url(request.headers)}/pictures/{name}"}
        if order.response_format == "url":
            return [json.dumps({**link, "info": result.info}).encode()]
        return _with_file(link, result)


async def _as_events(order: Order, pipeline: str, first: News, rest: AsyncIterator[News]) -> AsyncIterator[bytes]:
    kind = "image_edit" if order.is_edit else "image_generation"
    said: dict[int, object] = {}
    sent_at = 0.0
    item: News | None = first
    try:
        while item:
            number, news = item
            if isinstance(news, Result):
                picture = {**_describe(news, pipeline), "quality": "auto", "usage": _NO_USAGE}
                yield _event(f"{kind}.completed", {"index": number, "created_at": int(time.time()), **picture}, news)
            else:
                state = {**news, "seconds_left": None} if order.wants_progress else None
                if state != said.get(number) or time.monotonic() > sent_at + _HEARTBEAT_SECONDS:
                    said[number], sent_at = state, time.monotonic()
                    yield _event(f"{kind}.progress", {"index": number, **news}) if state else b": working\n\n"
            item = await anext(rest, None)
    except Exception as error:
        yield _event("error", as_api_error(error).body)


def _event(kind: str, body: dict[str, Any], result: Result | None = None) -> bytes:
    body = {"type": kind, **body}
    data = _with_file(body, result) if result else [json.dumps(body).encode()]
    return b"".join([f"event: {kind}\ndata: ".encode(), *data, b"\n\n"])


def _with_file(body: dict[str, Any], result: Result) -> list[bytes]:
    """In parts, to be copied once. Base64 needs no escaping, and `json` would take milliseconds to find that out."""
    head = json.dumps({**body, "info": result.info}).encode()
    return [head[:-1], b', "b64_json": "', pybase64.b64encode(result.data), b'"}']


def _describe(result: Result, pipeline: str) -> dict[str, str]:
    size = "{width}x{height}".format(**result.info)
    return {"model": pipeline, "size": size, "output_format": result.info["output_format"], "background": "opaque"}
