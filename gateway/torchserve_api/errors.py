"""Turns any error into the status and the body that TorchServe's callers expect."""

import uuid

from starlette.responses import Response

from ...client.errors import ServerError
from ..errors import as_api_error, json_response

REQUEST_ID_HEADER = "x-request-id"
# TorchServe names an error after its Java class. The keys are the codes of ApiError.
_TYPE_BY_CODE = {
    "invalid_api_key": "InvalidKeyException",
    "model_not_found": "ModelNotFoundException",
    "version_not_found": "ModelVersionNotFoundException",
    "server_error": "InternalServerException",
}
_TYPE_BY_STATUS = {
    404: "ResourceNotFoundException",
    405: "MethodNotAllowedException",
    408: "RequestTimeoutException",
    409: "ConflictStatusException",
    503: "ServiceUnavailableException",
}


def is_torchserve_route(path: str) -> bool:
    return path in ("/ping", "/predictions") or path.startswith("/predictions/")


def new_request_id() -> str:
    return str(uuid.uuid4())


def torchserve_error_response(error: Exception, request_id: str | None = None) -> Response:
    api_error = as_api_error(error)
    status = api_error.status
    # TorchServe answers 503 both for a full queue and for a handler that raises.
    if status == 429 or isinstance(error, ServerError):
        status = 503
    error_type = _TYPE_BY_CODE.get(api_error.code) or _TYPE_BY_STATUS.get(status, "BadRequestException")
    headers = {**(api_error.headers or {}), REQUEST_ID_HEADER: request_id or new_request_id()}
    return json_response({"code": status, "type": error_type, "message": str(api_error)}, status, headers)
