"""TorchServe's routes. A handler's name and docstring show in /openapi.json."""

import secrets
from collections.abc import Mapping
from typing import Any

from fastapi import APIRouter, Request
from pydantic import BaseModel
from starlette.responses import Response
from starlette.types import Send

from ...client import InvalidRequestError, PipelineNotFoundError, Result
from ...client.schemas import PipelineDescription
from ..context import GatewayContext
from ..errors import ApiError, as_api_error, json_response
from ..http.disconnects import respond_while_connected
from ..http.parsing import Fields
from ..inputs import check_prompt
from ..log.record import current_request
from ..openai_api.schema import ASKS_FOR_KEY, PICTURE_CONTENT, describe_body
from ..pictures import Accept, picture_response, reject_if_flagged
from ..replicas.job import DispatchedJob, as_result, as_tensors
from .bodies import read_prediction
from .requests import Prediction, name_as_sent, parse_prediction

# Nearly every model archive has this version. As on Triton's routes, it means whichever is being served.
_ANY_VERSION = ("1", "1.0")


class PredictionFailure(BaseModel):
    """The body of an error on TorchServe's routes."""

    code: int
    type: str
    message: str
    request_id: str


_RESPONSES: dict[int | str, Any] = {
    200: {"content": PICTURE_CONTENT, "description": "The picture."},
    "4XX": {"model": PredictionFailure, "description": "A wrong request."},
    "5XX": {"model": PredictionFailure, "description": "A failure; or with `Retry-After`, a full or starting server."},
}


def torchserve_routes(context: GatewayContext) -> APIRouter:
    router = APIRouter(tags=["TorchServe"])
    body = describe_body(Prediction)
    body["requestBody"]["content"]["application/octet-stream"] = {"schema": {"type": "string", "format": "binary"}}

    @router.post(
        "/predictions/{name}",
        response_class=Response,
        responses=_RESPONSES,
        dependencies=ASKS_FOR_KEY,
        openapi_extra=body,
    )
    @router.put("/predictions/{name}", include_in_schema=False)
    @router.api_route("/predictions/{name}/{version}", methods=["POST", "PUT"], include_in_schema=False)
    async def predict(name: str, request: Request) -> Response:
        """Answers a photo with a picture's bytes. PUT works too, and any field may be a query parameter."""

        async def handle(fields: Fields, send: Send) -> None:
            response = picture_response(await _predict(context, name, request, fields))
            await response(request.scope, request.receive, send)

        return respond_while_connected(request, context.body_limiter, read_prediction, handle)

    @router.get("/ping")
    @router.api_route("/ping", methods=["POST", "PUT", "PATCH", "DELETE", "OPTIONS"], include_in_schema=False)
    async def ping() -> Response:
        """Succeeds if at least one Triton takes requests. It needs no key."""
        if (await context.pool.status())["ready"]:
            return json_response({"status": "Healthy"})
        return json_response({"status": "Unhealthy"}, 500)

    return router


async def _predict(context: GatewayContext, name: str, http_request: Request, body: Fields) -> Result:
    record = current_request()
    request = parse_prediction(body, dict(http_request.query_params))
    version = http_request.path_params.get("version", _ANY_VERSION[0])

    def check(served: Mapping[str, PipelineDescription]) -> None:
        if name not in served:
            raise PipelineNotFoundError(f"Model not found: {name[:80]}")
        _check_version(name, version, served[name].get("version"))
        request.check_spelling(served[name])
        check_prompt("prompt" in request.inputs, served[name])

    defaults = {
        "job_id": record.id,
        # The seed is chosen here, so that a retry on another replica gives the same picture.
        "seed": secrets.randbelow(2**53),
        "output_format": Accept(http_request.headers.get("accept", "")).preferred_format,
    }
    job = DispatchedJob(name, as_tensors({**defaults, **request.inputs}), record)
    await context.dispatcher.check_request(record, check)
    try:
        result = as_result(await context.dispatcher.generate(job))
    except InvalidRequestError as error:
        raise name_as_sent(as_api_error(error), request.sent_as) from error
    # The pipeline may have been reloaded meanwhile.
    _check_version(name, version, result.info.get("version"))
    reject_if_flagged(result)
    return result


def _check_version(name: str, version: str, served: int | None) -> None:
    if version not in (*_ANY_VERSION, f"{served}", f"{served}.0"):
        message = f"Model version: {version[:40]} does not exist for model: {name}; call /predictions/{name}"
        raise ApiError(404, "version_not_found", message)
