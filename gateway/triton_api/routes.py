"""The routes, as Triton's clients and perf_analyzer call them."""

import json
from collections.abc import AsyncIterator
from contextlib import aclosing

from fastapi import APIRouter, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Send

from ...client import PipelineNotFoundError, SdtritonError
from ..errors import ApiError, json_response
from ..http.bodies import Bodies
from ..http.disconnects import answer_unless_hung_up
from ..replicas import Replicas
from .errors import as_triton_error
from .inference import first_row, infer, stream
from .requests import Inference, generate_body, infer_response, read_generate, read_infer

# With the first, a caller could have Triton run any code.
_CLOSED_APIS = ("repository", "systemsharedmemory", "cudasharedmemory", "logging", "trace", "models/{model}/trace")


def triton_routes(replicas: Replicas, bodies: Bodies) -> APIRouter:
    router = APIRouter(prefix="/v2", include_in_schema=False)

    @router.get("")
    async def server_metadata() -> Response:
        return json_response(await replicas.ask(lambda triton: triton.server_metadata()))

    @router.get("/health/live")
    @router.get("/health/ready")
    async def health() -> Response:
        return Response(status_code=200 if await replicas.ask(lambda triton: triton.is_ready()) else 400)

    @router.get("/models/stats")
    async def statistics() -> Response:
        return json_response(await replicas.ask(lambda triton: triton.statistics()))

    async def closed() -> Response:
        raise ApiError(403, "restricted", "This API is restricted; `ops deploy reload` changes the pipelines")

    for api in _CLOSED_APIS:
        router.add_api_route(f"/{api}{{rest:path}}", closed, methods=["GET", "POST"])
    for prefix in ("/models/{model}", "/models/{model}/versions/{version}"):
        router.include_router(_model_routes(replicas, bodies), prefix=prefix)
    return router


def _model_routes(replicas: Replicas, bodies: Bodies) -> APIRouter:
    router = APIRouter()

    @router.get("")
    async def metadata(request: Request) -> Response:
        return json_response(await replicas.ask(lambda triton: triton.model_metadata(_model_of(request))))

    @router.get("/config")
    async def config(request: Request) -> Response:
        return json_response(await replicas.ask(lambda triton: triton.config(_model_of(request))))

    @router.get("/stats")
    async def statistics(request: Request) -> Response:
        return json_response(await replicas.ask(lambda triton: triton.statistics(_model_of(request))))

    @router.get("/ready")
    async def ready(request: Request) -> Response:
        is_ready = await replicas.ask(lambda triton: triton.is_model_ready(_model_of(request)))
        return Response(status_code=200 if is_ready else 400)

    @router.post("/infer")
    async def run(request: Request) -> Response:
        async def answer(inference: Inference, send: Send) -> None:
            response = infer_response(model, inference, await infer(replicas, model, inference))
            await response(request.scope, request.receive, send)

        model = _model_of(request)
        return answer_unless_hung_up(request, bodies, read_infer, answer)

    @router.post("/generate")
    async def generate(request: Request) -> Response:
        async def answer(inference: Inference, send: Send) -> None:
            body = generate_body(model, inference, first_row(await infer(replicas, model, inference)))
            await Response(body, media_type="application/json")(request.scope, request.receive, send)

        model = _model_of(request)
        return answer_unless_hung_up(request, bodies, read_generate, answer)

    @router.post("/generate_stream")
    async def generate_stream(request: Request) -> Response:
        async def answer(inference: Inference, send: Send) -> None:
            async with aclosing(stream(replicas, model, inference)) as responses:
                await _send_events(model, inference, responses, send)

        model = _model_of(request)
        return answer_unless_hung_up(request, bodies, read_generate, answer)

    return router


def _model_of(request: Request) -> str:
    model, version = request.path_params["model"], request.path_params.get("version", "1")
    if version != "1" or not (model.isascii() and model.replace("_", "").replace("-", "").isalnum()):
        raise PipelineNotFoundError(f"Request for unknown model: '{model[:80]}' version {version[:20]} is not found")
    return model


async def _send_events(
    model: str, inference: Inference, responses: AsyncIterator[dict[str, bytes]], send: Send
) -> None:
    """An error is an event too. As in Triton, one that comes first makes the status 400, whatever its kind."""

    async def next_event() -> tuple[str | None, bool]:
        try:
            outputs = await anext(responses, None)
        except PipelineNotFoundError:
            raise
        except (ApiError, SdtritonError) as error:
            return f"data: {json.dumps({'error': as_triton_error(error).message})}\n\n", True
        if outputs is None:
            return None, False
        return f"data: {generate_body(model, inference, outputs)}\n\n", False

    async def events(event: str | None) -> AsyncIterator[str]:
        while event:
            yield event
            event, _ = await next_event()

    first, is_error = await next_event()
    headers = {"X-Accel-Buffering": "no"}
    await StreamingResponse(events(first), 400 if is_error else 200, headers, "text/event-stream").stream_response(send)
