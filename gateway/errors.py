"""Turns any error into the status and the body that OpenAI's clients expect."""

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
from .log.record import current_request
from .store.errors import DiskFullError, StoreError, StoreFullError

_TYPE_BY_STATUS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
# OpenAI's SDKs retry 408, 409 and 500 unless they are told not to.
DO_NOT_RETRY = {"x-should-retry": "false"}

# A request's `outcome` in the log, by its error's code. Any other code means that the request was invalid.
_OUTCOME_BY_CODE = {
    "cancelled": "cancelled",
    "deadline_passed": "expired",
    "server_error": "failed",
    **dict.fromkeys(("invalid_api_key", "not_permitted", "cross_site", "unknown_host", "restricted"), "refused"),
    **dict.fromkeys(("server_full", "insufficient_quota", "unavailable", "store_full", "store_unavailable"), "refused"),
}

log = logging.getLogger("sdtriton")


class ApiError(Exception):
    """An error response in OpenAI's format, which a route raises. `param` names the field that is at fault."""

    def __init__(
        self, status: int, code: str, message: str, param: str | None = None, headers: dict[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param
        self.headers = headers

    @property
    def outcome(self) -> str:
        return _OUTCOME_BY_CODE.get(self.code, "invalid")

    def body(self, request_id: str | None = None) -> dict[str, Any]:
        """By default it names the current request."""
        error = {
            "message": str(self),
            "type": _error_type(self.status, self.code),
            "param": self.param,
            "code": self.code,
        }
        return {"error": {**error, "request_id": request_id or current_request().id}}

    def response(self) -> Response:
        return json_response(self.body(), self.status, self.headers)


class ServerFullError(ApiError):
    """A rejection for overload. OpenAI's routes answer it with 429, and Triton's with its cause's 503."""

    def __init__(self, cause: UnavailableError) -> None:
        retry_after = cause.retry_after or RESTART_SECONDS
        super().__init__(429, "server_full", without_row(cause), headers={"Retry-After": f"{retry_after:.0f}"})
        self.cause = cause


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """Returns a JSON response. It is escaped to ASCII, since a caller's text may hold half of a surrogate pair."""
    return Response(json.dumps(body), status, headers, "application/json")


def bad_request(message: str, param: str | None = None) -> ApiError:
    return ApiError(400, "invalid_value", message, param)


def is_overloaded(error: BaseException) -> bool:
    return isinstance(error, UnavailableError) and error.reason is Reason.OVERLOADED


def as_api_error(error: Exception) -> ApiError:
    """Maps an error to OpenAI's format, and notes it for the request's line in the log."""
    api_error = _map_error(error)
    outcome, reason = api_error.outcome, api_error.code
    if isinstance(error, UnavailableError) and reason == "unavailable":
        reason = error.reason.value
        if error.reason is Reason.INTERRUPTED:
            outcome = "failed"
    # Any other `param` is the caller's own text.
    if api_error.code in ("invalid_value", "not_permitted") and api_error.param:
        reason += f" {api_error.param}"
    current_request().note(outcome=outcome, reason=reason, message=str(api_error))
    return api_error


def _map_error(error: Exception) -> ApiError:
    """It goes by the error's class and reason. One that is unexpected is logged."""
    message = without_row(error)
    if isinstance(error, ApiError):
        return error
    if isinstance(error, HTTPException):
        hint = f"{error.detail}; /docs lists the routes"
        return ApiError(error.status_code, "unknown_route", hint, headers=dict(error.headers or {}))
    if isinstance(error, InvalidRequestError):
        return bad_request(message, input_at_fault(error))
    if isinstance(error, PipelineNotFoundError):
        return ApiError(404, "model_not_found", message, "model")
    if isinstance(error, UnavailableError):
        return _from_unavailable(error)
    if isinstance(error, ServerConnectionError):
        return _from_unavailable(
            UnavailableError("Triton doesn't answer; it may be starting or restarting", Reason.RESTARTING)
        )
    if isinstance(error, ServerError):
        return ApiError(500, "server_error", message, headers=DO_NOT_RETRY)
    if isinstance(error, StoreFullError):
        return ApiError(507, "store_full", message, headers=DO_NOT_RETRY)
    details = {"fields": {"request_id": current_request().id}}
    if isinstance(error, StoreError):
        log.error("%s", error, extra=details)
        if isinstance(error, DiskFullError):
            return ApiError(507, "store_full", "The server's disk is full; tell its operator", headers=DO_NOT_RETRY)
        retry = {"Retry-After": str(RESTART_SECONDS)}
        return ApiError(503, "store_unavailable", "The server's job store doesn't answer", headers=retry)
    log.error("The gateway failed on a request", exc_info=error, extra=details)
    return ApiError(500, "server_error", "The gateway failed on this request; see its log", headers=DO_NOT_RETRY)


def _error_type(status: int, code: str) -> str:
    if code == "moderation_blocked":
        return "image_generation_user_error"
    if status >= 500:
        return "server_error"
    return _TYPE_BY_STATUS.get(status, "invalid_request_error")


def _from_unavailable(error: UnavailableError) -> ApiError:
    message, seconds = without_row(error), error.retry_after or RESTART_SECONDS
    if is_overloaded(error):
        return ServerFullError(error)
    if error.reason is Reason.DEADLINE_PASSED:
        return ApiError(408, "deadline_passed", message, "deadline", DO_NOT_RETRY)
    if error.reason is Reason.CANCELLED:
        return ApiError(409, "cancelled", message, headers=DO_NOT_RETRY)
    return ApiError(503, "unavailable", message, headers={"Retry-After": f"{seconds:.0f}"})
