"""Turns any error into the status and the body that TorchServe's callers expect."""

from starlette.responses import Response

from ...client.errors import ServerError
from ..errors import as_api_error, json_response
from ..log.record import current_request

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


def torchserve_error_response(error: Exception) -> Response:
    api_error = as_api_error(error)
    status = api_error.status
    # TorchServe answers 503 both for a full queue and for a handler that raises.
    if api_error.code == "server_full" or isinstance(error, ServerError):
        status = 503
    error_type = _TYPE_BY_CODE.get(api_error.code) or _TYPE_BY_STATUS.get(status, "BadRequestException")
    body = {"code": status, "type": error_type, "message": str(api_error), "request_id": current_request().id}
    return json_response(body, status, api_error.headers)
