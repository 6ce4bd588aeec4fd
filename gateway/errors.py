"""Every failure, as the status and the body that OpenAI's clients expect."""

import json
import logging
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response

from ..client.errors import (
    RESTART_SECONDS,
    InvalidRequestError,
    PipelineNotFoundError,
    Reason,
    ServerConnectionError,
    ServerError,
    UnavailableError,
    without_row,
)
from ..client.fields import input_at_fault

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
# OpenAI's SDKs retry 408, 409 and 500 unless they are told not to.
_FINAL = {"x-should-retry": "false"}

log = logging.getLogger("uvicorn.error")


class ApiError(Exception):
    def __init__(
        self, status: int, code: str, message: str, param: str | None = None, headers: dict[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers
        kind = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
        if code == "moderation_blocked":
            kind = "image_generation_user_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def response(self) -> Response:
        return json_response(self.body, self.status, self.headers)


class ServerFullError(ApiError):
    """A rejection for overload. OpenAI's routes answer it with 429, and Triton's with its cause's 503."""

    def __init__(self, cause: UnavailableError) -> None:
        retry_after = cause.retry_after or RESTART_SECONDS
        super().__init__(429, "server_full", without_row(cause), headers={"Retry-After": f"{retry_after:.0f}"})
        self.cause = cause


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """In ASCII, since a caller's text may hold half of a surrogate pair."""
    return Response(json.dumps(body), status, headers, "application/json")


def invalid(message: str, param: str | None = None) -> ApiError:
    return ApiError(400, "invalid_value", message, param)


def is_full(error: BaseException) -> bool:
    return isinstance(error, UnavailableError) and error.reason is Reason.OVERLOADED


def as_api_error(error: Exception) -> ApiError:
    message = without_row(error)
    if isinstance(error, ApiError):
        return error
    if isinstance(error, HTTPException):
        hint = f"{error.detail}; /docs lists the routes"
        return ApiError(error.status_code, "unknown_route", hint, headers=dict(error.headers or {}))
    if isinstance(error, InvalidRequestError):
        return invalid(message, input_at_fault(error))
    if isinstance(error, PipelineNotFoundError):
        return ApiError(404, "model_not_found", message, "model")
    if isinstance(error, UnavailableError):
        return _unavailable(error)
    if isinstance(error, ServerConnectionError):
        return _unavailable(
            UnavailableError("Triton doesn't answer; it may be starting or restarting", Reason.RESTARTING)
        )
    if isinstance(error, ServerError):
        return ApiError(500, "server_error", message, headers=_FINAL)
    log.error("The gateway failed on a request", exc_info=error)
    return ApiError(500, "server_error", "The gateway failed on this request; see its log", headers=_FINAL)


def _unavailable(error: UnavailableError) -> ApiError:
    message, seconds = without_row(error), error.retry_after or RESTART_SECONDS
    if is_full(error):
        return ServerFullError(error)
    if error.reason is Reason.DEADLINE_PASSED:
        return ApiError(408, "deadline_passed", message, "deadline", _FINAL)
    if error.reason is Reason.CANCELLED:
        return ApiError(409, "cancelled", message, headers=_FINAL)
    return ApiError(503, "unavailable", message, headers={"Retry-After": f"{seconds:.0f}"})
