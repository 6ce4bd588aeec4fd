"""The routes."""

import time
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.responses import Response
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException

from ..client import SdtritonError, UnavailableError
from .access import Access, Guard, error_response
from .errors import ApiError, json_response
from .http.bodies import Bodies
from .openai_api.links import LIFE_SECONDS, Links
from .openai_api.peers import FROM_PEER_HEADER, Peers
from .openai_api.requests import choose_pipeline
from .openai_api.responses import Answers
from .openai_api.schema import IGNORED, Edit, Failure, Generation, Model, Models, Pictures, describe_body
from .pages import add_pages
from .replicas import Replicas
from .triton_api.routes import triton_routes

_FAILURES: dict[int | str, Any] = {
    "4XX": {"model": Failure, "description": "A wrong request; or with 429, a full server. See `Retry-After`."},
    "5XX": {"model": Failure, "description": "With 503, the server is starting or stopping. See `Retry-After`."},
}
_PICTURES: dict[int | str, Any] = {
    200: {"model": Pictures, "content": {"text/event-stream": {}}, "description": "The pictures, or their events."}
}
_ABOUT = f"OpenAI's images API, with a pipeline's own inputs as extra fields. These are ignored: {', '.join(IGNORED)}."


def make_app(replicas: Replicas, bodies: Bodies, access: Access, peers: Peers | None = None) -> FastAPI:
    """Every route."""
    # Relative, so that it holds under a proxy's prefix.
    about = {"title": "sdtriton", "version": version("sdtriton"), "description": _ABOUT, "servers": [{"url": "."}]}
    app, links = _guarded_app(access, **about), Links()
    # The guard checks the key. This only has the OpenAPI page ask for it.
    keyed = [Depends(HTTPBearer(auto_error=False))]
    for router in (_image_routes(Answers(replicas, bodies, links)), _model_routes(replicas), _job_routes(replicas)):
        app.include_router(router, prefix="/v1", dependencies=keyed, responses=_FAILURES)
    app.include_router(triton_routes(replicas, bodies))
    app.include_router(_open_routes(replicas, links, peers), responses=_FAILURES)
    add_pages(app)
    return app


def make_triton_app(replicas: Replicas, bodies: Bodies, access: Access) -> FastAPI:
    """Only Triton's routes, for its HTTP port."""
    app = _guarded_app(access, openapi_url=None)
    app.include_router(triton_routes(replicas, bodies))
    return app


def _guarded_app(access: Access, **options: Any) -> FastAPI:
    async def answer_error(request: Request, error: Exception) -> Response:
        return error_response(request.scope["path"], error)

    handlers: Any = dict.fromkeys((ApiError, SdtritonError, HTTPException, Exception), answer_error)
    # A redirect would name the gateway's own address, and not a proxy's.
    app = FastAPI(docs_url=None, redoc_url=None, redirect_slashes=False, exception_handlers=handlers, **options)
    app.add_middleware(Guard, access=access)
    return app


def _image_routes(answers: Answers) -> APIRouter:
    router = APIRouter(prefix="/images", tags=["Pictures"], responses=_PICTURES)

    @router.post("/generations", openapi_extra=describe_body(Generation))
    async def generate(request: Request) -> Response:
        return answers.to(request, Generation)

    @router.post("/edits", openapi_extra=describe_body(Edit))
    async def edit(request: Request) -> Response:
        """In JSON, a photo is base64 or a data URL. Links are never fetched."""
        return answers.to(request, Edit)

    return router


def _model_routes(replicas: Replicas) -> APIRouter:
    router, started = APIRouter(prefix="/models", tags=["Models"]), int(time.time())

    def describe(name: str, details: dict[str, Any]) -> Model:
        return Model(id=name, object="model", created=started, owned_by="sdtriton", details=details)

    @router.get("")
    async def list_models() -> Models:
        return Models(object="list", data=[describe(*each) for each in (await replicas.pipelines()).items()])

    @router.get("/{model}")
    async def get_model(model: str) -> Model:
        pipelines = await replicas.pipelines()
        name = choose_pipeline(model, pipelines)
        return describe(name, pipelines[name])

    return router


def _job_routes(replicas: Replicas) -> APIRouter:
    router = APIRouter(tags=["Jobs and load"])

    @router.post("/jobs/{job_id:path}/cancel")
    async def cancel_job(job_id: str) -> dict[str, Any]:
        """Its whole request fails with 409."""
        return await replicas.find_job(job_id, cancel=True)

    @router.get("/jobs/{job_id:path}")
    async def get_progress(job_id: str) -> dict[str, Any]:
        """Of a request that was sent with this `job_id`."""
        return await replicas.find_job(job_id, cancel=False)

    @router.get("/status")
    async def get_status() -> dict[str, Any]:
        """The load in all, and each replica's own report."""
        return await replicas.status()

    return router


def _open_routes(replicas: Replicas, links: Links, peers: Peers | None) -> APIRouter:
    router = APIRouter(tags=["Without a key"])

    @router.get("/health/live")
    async def live() -> dict[str, bool]:
        """The gateway runs."""
        return {"live": True}

    @router.get("/health/ready")
    async def ready() -> Response:
        """At least one Triton takes requests."""
        if not (await replicas.status())["ready"]:
            raise UnavailableError("No Triton is ready")
        return json_response({"ready": True})

    @router.get("/pictures/{name}", response_class=Response, responses={200: {"content": {"image/*": {}}}})
    async def picture(name: str, request: Request) -> Response:
        """Where `response_format=url` points."""
        file = links.find(name)
        if file is None and peers and FROM_PEER_HEADER not in request.headers:
            file = await peers.find_picture(name)
        if file is None:
            raise ApiError(404, "picture_gone", f"No such picture; a link lasts {LIFE_SECONDS // 60} minutes at most")
        return Response(file, media_type=f"image/{name.rpartition('.')[2]}", headers={"Cache-Control": "private"})

    return router
