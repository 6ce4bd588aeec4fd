"""Handles a request for images from start to end: it stores it, or sends its images as JSON, events or a file."""

import time
from collections.abc import Mapping
from contextlib import aclosing

from pydantic import BaseModel
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from ...client import Result, SdtritonError
from ...client.schemas import PipelineDescription
from ..context import GatewayContext
from ..errors import ApiError
from ..http.disconnects import respond_while_connected
from ..http.parsing import Fields, read_fields
from ..inputs import check_prompt
from ..jobs.responses import accepted_response
from ..jobs.submission import JobSubmitter, asks_for_async, read_idempotency
from ..log.record import current_request
from ..pictures import Accept, picture_response
from .events import EventStream
from .generation import collect_images, generate_images
from .links import LinkMaker
from .requests import ImageRequest, choose_pipeline, parse_image_request
from .responses import images_response, links_to, wants_links


class ImageResponder:
    """Serves the routes that generate images."""

    def __init__(self, context: GatewayContext, links: LinkMaker, submitter: JobSubmitter) -> None:
        self._dispatcher = context.dispatcher
        self._body_limiter = context.body_limiter
        self._links = links
        self._submitter = submitter

    def respond(self, http_request: Request, schema: type[BaseModel]) -> Response:
        """Returns a response that reads the body as `schema`, and then does as that asks."""

        async def handle(fields: Fields, send: Send) -> None:
            headers = http_request.headers
            request = parse_image_request(fields, schema, Accept(headers.get("accept", "")))
            if request.is_streamed and not asks_for_async(headers):
                return await self._stream(request, send)
            if asks_for_async(headers):
                response = await self._store(request, fields, headers)
            else:
                response = await self._generate(request, headers)
            await response(http_request.scope, http_request.receive, send)

        return respond_while_connected(http_request, self._body_limiter, read_fields, handle)

    async def _find_pipeline(self, request: ImageRequest, runs_now: bool = True) -> tuple[str, PipelineDescription]:
        def check(served: Mapping[str, PipelineDescription]) -> None:
            check_prompt("prompt" in request.inputs[0], served[choose_pipeline(request.model, served)])

        pipelines = await self._dispatcher.check_request(current_request(), check, runs_now)
        pipeline = choose_pipeline(request.model, pipelines)
        return pipeline, pipelines[pipeline]

    async def _generate(self, request: ImageRequest, headers: Headers) -> Response:
        arrival = time.monotonic()
        pipeline, description = await self._find_pipeline(request)
        request = request.for_pipeline(description)
        results = await collect_images(generate_images(self._dispatcher, request, pipeline, description, arrival))
        if request.wants_bytes:
            return picture_response(results[0])
        links = await self._link(results, request.response_format, headers)
        return images_response(results, links, request.response_format, pipeline, time.time())

    async def _link(self, results: list[Result], response_format: str | None, headers: Headers) -> list[str] | None:
        if wants_links(response_format, headers) and (names := await self._links.store(results, bool(response_format))):
            return links_to(names, headers)
        return None

    async def _stream(self, request: ImageRequest, send: Send) -> None:
        arrival = time.monotonic()
        pipeline, description = await self._find_pipeline(request)
        request = request.for_pipeline(description)
        async with aclosing(generate_images(self._dispatcher, request, pipeline, description, arrival)) as events:
            await EventStream(request, pipeline).send_all(events, send)

    async def _store(self, request: ImageRequest, fields: Fields, headers: Headers) -> Response:
        idempotency = await read_idempotency(headers, fields, request)
        try:
            pipeline, description = await self._find_pipeline(request, runs_now=False)
            request = request.for_pipeline(description).without_previews()
            job = await self._submitter.submit(request, pipeline, description, idempotency)
        except (ApiError, SdtritonError):
            # A repeat finds its job whatever has changed since, such as the key's quota or the pipelines.
            if not (repeated := await self._submitter.find_repeated(idempotency)):
                raise
            job = repeated
        return accepted_response(job, headers)
