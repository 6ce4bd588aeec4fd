"""The routes of OpenAI's API, and those that sdtriton adds to it.

A handler's name and docstring show in /openapi.json, as its operation id and its description.
"""

import time
from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import Response

from ...client.schemas import PipelineDescription
from ..context import GatewayContext
from ..errors import ApiError
from ..jobs.submission import JobSubmitter
from ..keys.limits import visible_pipelines
from ..log.record import current_request
from ..loras import list_loras
from ..replicas.pool import ReplicaPool
from ..store.files import LINK_TTL_SECONDS
from ..store.store import Store
from .handler import ImageResponder
from .links import LinkMaker
from .requests import choose_pipeline
from .schema import (
    ASKS_FOR_KEY,
    ASYNC_HEADERS,
    ERROR_RESPONSES,
    IGNORED_FIELDS,
    IMAGE_RESPONSES,
    Edit,
    Generation,
    Lora,
    Loras,
    Model,
    Models,
    describe_body,
)

API_DESCRIPTION = (
    "OpenAI's images API, with a pipeline's own inputs as extra fields. "
    f"These are ignored: {', '.join(IGNORED_FIELDS)}."
)


def openai_routes(context: GatewayContext, store: Store, submitter: JobSubmitter) -> APIRouter:
    """Returns the routes under `/v1`, but for those of jobs, and the one that serves linked images."""
    responder = ImageResponder(context, LinkMaker(store), submitter)
    router = APIRouter(responses=ERROR_RESPONSES)
    for routes in (_image_routes(responder), _model_routes(context.pool), _status_routes(context.pool)):
        router.include_router(routes, prefix="/v1", dependencies=ASKS_FOR_KEY)
    router.include_router(_download_routes(store))
    return router


def _image_routes(responder: ImageResponder) -> APIRouter:
    router = APIRouter(prefix="/images", tags=["Pictures"], responses=IMAGE_RESPONSES)

    @router.post("/generations", openapi_extra=describe_body(Generation) | ASYNC_HEADERS)
    async def generate(request: Request) -> Response:
        """Generates images from a prompt."""
        return responder.respond(request, Generation)

    @router.post("/edits", openapi_extra=describe_body(Edit) | ASYNC_HEADERS)
    async def edit(request: Request) -> Response:
        """Generates images from a photo and a prompt. In JSON, a photo is base64 or a data URL, and never a link."""
        return responder.respond(request, Edit)

    return router


def _model_routes(pool: ReplicaPool) -> APIRouter:
    router = APIRouter(prefix="/models", tags=["Models"])
    started_at = int(time.time())

    def as_model(name: str, description: PipelineDescription) -> Model:
        # A replica of the last release names no version.
        version, details = description.get("version"), dict(description)
        return Model(id=name, object="model", created=started_at, owned_by="sdtriton", version=version, details=details)

    @router.get("")
    async def list_models() -> Models:
        """Lists the pipelines that are being served, and that the key may use."""
        pipelines = visible_pipelines(current_request().key, await pool.pipelines())
        return Models(object="list", data=[as_model(name, description) for name, description in pipelines.items()])

    @router.get("/{model}")
    async def get_model(model: str) -> Model:
        """Describes one pipeline."""
        pipelines = visible_pipelines(current_request().key, await pool.pipelines())
        name = choose_pipeline(model, pipelines)
        return as_model(name, pipelines[name])

    @router.get("/{model}/loras")
    async def list_model_loras(model: str) -> Loras:
        """Lists the pipeline's LoRAs that the key may use."""
        key = current_request().key
        names = await list_loras(pool, key, choose_pipeline(model, visible_pipelines(key, await pool.pipelines())))
        return Loras(object="list", data=[Lora(id=name) for name in names])

    return router


def _status_routes(pool: ReplicaPool) -> APIRouter:
    router = APIRouter(tags=["Jobs and load"])

    @router.get("/status")
    async def get_status() -> dict[str, Any]:
        """Returns the total load, and each replica's own status."""
        status = await pool.status()
        for replica in status["replicas"]:
            if "pipelines" in replica:
                replica["pipelines"] = visible_pipelines(current_request().key, replica["pipelines"])
        return status

    return router


def _download_routes(store: Store) -> APIRouter:
    router = APIRouter(tags=["Without a key"])

    @router.get("/pictures/{name}", response_class=Response, responses={200: {"content": {"image/*": {}}}})
    async def picture(name: str) -> Response:
        """Downloads an image that `response_format=url` linked to."""
        file = await store.run(store.files.read_link, name)
        if file is None:
            message = f"No such picture; a link lasts {LINK_TTL_SECONDS // 60} minutes at most, or as long as its job"
            raise ApiError(404, "picture_gone", message)
        extension = name.rpartition(".")[2]
        return Response(file, media_type=f"image/{extension}", headers={"Cache-Control": "private"})

    return router
