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
from ..replicas.pool import ReplicaPool
from .handler import ImageResponder
from .links import LINK_TTL_SECONDS, LinkedImageStore
from .peers import FROM_PEER_HEADER, PeerGateways
from .requests import choose_pipeline
from .schema import (
    ASKS_FOR_KEY,
    ERROR_RESPONSES,
    IGNORED_FIELDS,
    IMAGE_RESPONSES,
    Edit,
    Generation,
    Model,
    Models,
    describe_body,
)

API_DESCRIPTION = (
    "OpenAI's images API, with a pipeline's own inputs as extra fields. "
    f"These are ignored: {', '.join(IGNORED_FIELDS)}."
)


def openai_routes(context: GatewayContext, peers_url: str | None) -> APIRouter:
    """Returns the routes under `/v1`, and the one that serves linked images."""
    linked_images = LinkedImageStore()
    peers = PeerGateways(peers_url) if peers_url else None
    router = APIRouter(responses=ERROR_RESPONSES)
    for routes in (_image_routes(context, linked_images), _model_routes(context.pool), _job_routes(context.pool)):
        router.include_router(routes, prefix="/v1", dependencies=ASKS_FOR_KEY)
    router.include_router(_download_routes(linked_images, peers))
    return router


def _image_routes(context: GatewayContext, linked_images: LinkedImageStore) -> APIRouter:
    router = APIRouter(prefix="/images", tags=["Pictures"], responses=IMAGE_RESPONSES)
    responder = ImageResponder(context, linked_images)

    @router.post("/generations", openapi_extra=describe_body(Generation))
    async def generate(request: Request) -> Response:
        """Generates images from a prompt."""
        return responder.respond(request, Generation)

    @router.post("/edits", openapi_extra=describe_body(Edit))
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
        """Lists the pipelines that are being served."""
        pipelines = await pool.pipelines()
        return Models(object="list", data=[as_model(name, description) for name, description in pipelines.items()])

    @router.get("/{model}")
    async def get_model(model: str) -> Model:
        """Describes one pipeline."""
        pipelines = await pool.pipelines()
        name = choose_pipeline(model, pipelines)
        return as_model(name, pipelines[name])

    return router


def _job_routes(pool: ReplicaPool) -> APIRouter:
    router = APIRouter(tags=["Jobs and load"])

    @router.post("/jobs/{job_id:path}/cancel")
    async def cancel_job(job_id: str) -> dict[str, Any]:
        """Cancels a job. The whole request that it belongs to fails with 409."""
        return await pool.find_job(job_id, cancel=True)

    @router.get("/jobs/{job_id:path}")
    async def get_progress(job_id: str) -> dict[str, Any]:
        """Returns the progress of the request that was sent with this `job_id`."""
        return await pool.find_job(job_id, cancel=False)

    @router.get("/status")
    async def get_status() -> dict[str, Any]:
        """Returns the total load, and each replica's own status."""
        return await pool.status()

    return router


def _download_routes(linked_images: LinkedImageStore, peers: PeerGateways | None) -> APIRouter:
    router = APIRouter(tags=["Without a key"])

    @router.get("/pictures/{name}", response_class=Response, responses={200: {"content": {"image/*": {}}}})
    async def picture(name: str, request: Request) -> Response:
        """Downloads an image that `response_format=url` linked to."""
        file = linked_images.get(name)
        if file is None and peers and FROM_PEER_HEADER not in request.headers:
            file = await peers.find_image(name)
        if file is None:
            message = f"No such picture; a link lasts {LINK_TTL_SECONDS // 60} minutes at most"
            raise ApiError(404, "picture_gone", message)
        extension = name.rpartition(".")[2]
        return Response(file, media_type=f"image/{extension}", headers={"Cache-Control": "private"})

    return router
