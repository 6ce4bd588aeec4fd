"""Triton's routes, as its own clients and perf_analyzer call them."""

from contextlib import aclosing

from fastapi import APIRouter, Request
from starlette.responses import Response
from starlette.types import Send

from ...client import PipelineNotFoundError
from ..context import GatewayContext
from ..errors import ApiError, json_response
from ..http.disconnects import respond_while_connected
from ..keys.limits import may_use, unknown_model_error
from ..log.record import current_request
from ..replicas.pool import ReplicaPool
from .inference import first_row, infer, stream
from .requests import InferRequest, read_generate, read_infer
from .responses import generate_body, infer_response, send_events

# These answer 403. With the repository API, a caller could have Triton run any code.
_RESTRICTED_APIS = ("repository", "systemsharedmemory", "cudasharedmemory", "logging", "trace", "models/{model}/trace")


def triton_routes(context: GatewayContext) -> APIRouter:
    """Returns the routes under `/v2`."""
    pool = context.pool
    router = APIRouter(prefix="/v2", include_in_schema=False)

    @router.get("")
    async def server_metadata() -> Response:
        return json_response(await pool.query_any(lambda triton: triton.server_metadata()))

    @router.get("/health/live")
    @router.get("/health/ready")
    async def health() -> Response:
        return _readiness_response(await pool.query_any(lambda triton: triton.is_ready()))

    @router.get("/models/stats")
    async def statistics() -> Response:
        models = (await pool.query_any(lambda triton: triton.statistics())).get("model_stats", [])
        return json_response({"model_stats": [each for each in models if may_use(current_request().key, each["name"])]})

    async def restricted() -> Response:
        raise ApiError(403, "restricted", "This API is restricted; `ops deploy reload` changes the pipelines")

    for api in _RESTRICTED_APIS:
        router.add_api_route(f"/{api}{{rest:path}}", restricted, methods=["GET", "POST"])
    for prefix in ("/models/{model}", "/models/{model}/versions/{version}"):
        router.include_router(_model_info_routes(pool), prefix=prefix)
        router.include_router(_inference_routes(context), prefix=prefix)
    return router


def _model_info_routes(pool: ReplicaPool) -> APIRouter:
    router = APIRouter()

    @router.get("")
    async def metadata(request: Request) -> Response:
        return json_response(await pool.query_any(lambda triton: triton.model_metadata(_model_name(request))))

    @router.get("/config")
    async def config(request: Request) -> Response:
        return json_response(await pool.query_any(lambda triton: triton.config(_model_name(request))))

    @router.get("/stats")
    async def statistics(request: Request) -> Response:
        return json_response(await pool.query_any(lambda triton: triton.statistics(_model_name(request))))

    @router.get("/ready")
    async def ready(request: Request) -> Response:
        is_ready = await pool.query_any(lambda triton: triton.is_model_ready(_model_name(request)))
        return _readiness_response(is_ready)

    return router


def _inference_routes(context: GatewayContext) -> APIRouter:
    router = APIRouter()

    @router.post("/infer")
    async def run(request: Request) -> Response:
        async def handle(body: InferRequest, send: Send) -> None:
            response = infer_response(model, body, await infer(context, model, body))
            await response(request.scope, request.receive, send)

        model = _model_name(request)
        return respond_while_connected(request, context.body_limiter, read_infer, handle)

    @router.post("/generate")
    async def generate(request: Request) -> Response:
        async def handle(body: InferRequest, send: Send) -> None:
            text = generate_body(model, body, first_row(await infer(context, model, body)))
            await Response(text, media_type="application/json")(request.scope, request.receive, send)

        model = _model_name(request)
        return respond_while_connected(request, context.body_limiter, read_generate, handle)

    @router.post("/generate_stream")
    async def generate_stream(request: Request) -> Response:
        async def handle(body: InferRequest, send: Send) -> None:
            async with aclosing(stream(context, model, body)) as responses:
                await send_events(model, body, responses, send)

        model = _model_name(request)
        return respond_while_connected(request, context.body_limiter, read_generate, handle)

    return router


def _readiness_response(is_ready: bool) -> Response:
    return Response(status_code=200 if is_ready else 400)


def _model_name(request: Request) -> str:
    """Returns the name of the model in the path. It raises for one that no model can have, or the key may not use."""
    model, version = request.path_params["model"], request.path_params.get("version", "1")
    if version != "1" or not (model.isascii() and model.replace("_", "").replace("-", "").isalnum()):
        raise PipelineNotFoundError(f"Request for unknown model: '{model[:80]}' version {version[:20]} is not found")
    if not may_use(current_request().key, model):
        raise unknown_model_error(model)
    return model
