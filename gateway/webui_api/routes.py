"""WebUI's routes. They are left out of /openapi.json, since their callers are written against WebUI's own."""

from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import APIRouter, Request
from starlette.responses import Response
from starlette.types import Send

from ..context import GatewayContext
from ..errors import json_response
from ..http.disconnects import respond_while_connected
from ..http.parsing import Fields, read_json
from ..store.store import Store
from . import fields
from .callers import Callers, OpenRequest, identify_caller
from .generation import generate
from .images import in_image_thread
from .lists import list_routes, served_pipelines
from .options import check_clip_skip
from .png_info import PngInfo, describe_png
from .progress import describe_progress


def webui_routes(context: GatewayContext, store: Store) -> APIRouter:
    router, callers = APIRouter(prefix="/sdapi/v1", include_in_schema=False), Callers(store)
    router.include_router(_picture_routes(context, callers))
    router.include_router(_caller_routes(context, callers))
    router.include_router(list_routes(context.pool, callers))
    return router


def _picture_routes(context: GatewayContext, callers: Callers) -> APIRouter:
    router = APIRouter()

    def respond(http_request: Request, schema: type[fields.Request]) -> Response:
        async def answer(body: Fields) -> dict[str, Any]:
            caller, request = identify_caller(http_request), fields.parse_request(body, schema)
            options = (await callers.options(caller)).changed_by(request.override_settings)
            open_request = OpenRequest(request.count)
            work = generate(context.dispatcher, request, options, open_request)
            response = await callers.run(caller, open_request, work)
            if request.override_settings and not request.override_settings_restore_afterwards:
                await callers.set_options(caller, (await callers.options(caller)).changed_by(request.override_settings))
            return response

        return _answer_json(context, http_request, answer)

    @router.post("/txt2img")
    async def txt2img(request: Request) -> Response:
        return respond(request, fields.Txt2Img)

    @router.post("/img2img")
    async def img2img(request: Request) -> Response:
        return respond(request, fields.Img2Img)

    @router.post("/png-info")
    async def png_info(request: Request) -> Response:
        return _answer_json(
            context, request, lambda body: in_image_thread(describe_png, fields.validate(body, PngInfo))
        )

    return router


def _caller_routes(context: GatewayContext, callers: Callers) -> APIRouter:
    router = APIRouter()

    @router.get("/options")
    async def get_options(request: Request) -> dict[str, Any]:
        return (await callers.options(identify_caller(request))).describe(await served_pipelines(context.pool))

    @router.post("/options")
    async def set_options(request: Request) -> Response:
        async def answer(changes: Fields) -> None:
            caller, served = identify_caller(request), await served_pipelines(context.pool)
            options = (await callers.options(caller)).changed_by(changes)
            description = served[options.pipeline(served)]
            check_clip_skip("CLIP_stop_at_last_layers", options.CLIP_stop_at_last_layers, description)
            await callers.set_options(caller, options)

        return _answer_json(context, request, answer)

    @router.get("/progress")
    async def progress(request: Request) -> dict[str, Any]:
        skips_preview = request.query_params.get("skip_current_image", "").lower() in ("true", "1")
        open_request = callers.oldest_request(identify_caller(request))
        return await describe_progress(open_request, context.pool, with_preview=not skips_preview)

    @router.post("/interrupt")
    async def interrupt(request: Request) -> dict[str, Any]:
        callers.interrupt(identify_caller(request))
        return {}

    return router


def _answer_json(context: GatewayContext, request: Request, answer: Callable[[Fields], Awaitable[Any]]) -> Response:
    """Returns a response that reads a JSON object, and sends what `answer` makes of it."""

    async def handle(body: Fields, send: Send) -> None:
        await json_response(await answer(body))(request.scope, request.receive, send)

    return respond_while_connected(request, context.body_limiter, lambda _, chunks: read_json(chunks), handle)
