"""Assembles the FastAPI apps. Each API is a folder with a `routes.py`, and one line in `create_app`."""

from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import Response
from starlette.exceptions import HTTPException

from ..client import SdtritonError
from .access import AccessConfig, AccessMiddleware, error_response
from .context import GatewayContext
from .errors import ApiError
from .health import health_routes
from .jobs.routes import job_routes
from .jobs.submission import JobSubmitter
from .openai_api.routes import API_DESCRIPTION, openai_routes
from .pages import add_pages
from .store.store import Store
from .torchserve_api.routes import torchserve_routes
from .triton_api.routes import triton_routes
from .webui_api.routes import webui_routes


def create_app(context: GatewayContext, access: AccessConfig, store: Store, submitter: JobSubmitter) -> FastAPI:
    """Returns the app for the gateway's own port, which has every route."""
    app = _create_empty_app(
        access,
        title="sdtriton",
        version=version("sdtriton"),
        description=API_DESCRIPTION,
        # The URL is relative, so that it holds under a proxy's prefix.
        servers=[{"url": "."}],
    )
    assert context.stored_jobs
    app.include_router(openai_routes(context, store, submitter))
    app.include_router(job_routes(context.stored_jobs, context.pool, store))
    app.include_router(triton_routes(context))
    app.include_router(torchserve_routes(context))
    app.include_router(webui_routes(context, store))
    app.include_router(health_routes(context))
    add_pages(app)
    return app


def create_triton_app(context: GatewayContext, access: AccessConfig) -> FastAPI:
    """Returns the app for Triton's HTTP port, which has only Triton's routes."""
    app = _create_empty_app(access, openapi_url=None)
    app.include_router(triton_routes(context))
    return app


def _create_empty_app(access: AccessConfig, **options: Any) -> FastAPI:
    """Returns an app with the access checks and the error handling, but no routes."""

    async def handle_error(request: Request, error: Exception) -> Response:
        return error_response(request.scope["path"], error)

    handlers: Any = dict.fromkeys((ApiError, SdtritonError, HTTPException, Exception), handle_error)
    app = FastAPI(
        docs_url=None,
        redoc_url=None,
        # A redirect would name the gateway's own address, and not a proxy's.
        redirect_slashes=False,
        # FastAPI's own spans hold the query, which may hold a prompt.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        exception_handlers=handlers,
        **options,
    )
    app.add_middleware(AccessMiddleware, access=access)
    return app
