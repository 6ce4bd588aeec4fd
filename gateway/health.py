"""The liveness and readiness probes, for load balancers and Kubernetes."""

from fastapi import APIRouter
from fastapi.responses import Response

from ..client import UnavailableError
from .context import GatewayContext
from .errors import json_response
from .openai_api.schema import ERROR_RESPONSES


def health_routes(context: GatewayContext) -> APIRouter:
    router = APIRouter(prefix="/health", tags=["Without a key"], responses=ERROR_RESPONSES)

    @router.get("/live")
    async def live() -> dict[str, bool]:
        """Succeeds while the gateway runs."""
        return {"live": True}

    @router.get("/ready")
    async def ready() -> Response:
        """Succeeds if at least one Triton takes requests."""
        status = await context.pool.status()
        if not status["ready"]:
            raise UnavailableError("No Triton is ready")
        return json_response({"ready": True})

    return router
