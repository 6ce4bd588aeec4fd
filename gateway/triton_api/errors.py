"""Turns any error into the status and the body that Triton's clients expect."""

from typing import NamedTuple

from starlette.responses import Response

from ...client.errors import (
    InvalidRequestError,
    PipelineNotFoundError,
    Reason,
    ServerConnectionError,
    UnavailableError,
    interrupted_error,
    retry_later_error,
)
from ...client.reason_codes import format_error
from ...client.transport import NotConnectedError
from ..errors import ServerFullError, as_api_error, json_response
from ..log.record import current_request


class TritonError(NamedTuple):
    """An error response in Triton's format."""

    status: int
    message: str
    headers: dict[str, str] | None = None

    def body(self) -> dict[str, str]:
        return {"error": self.message, "request_id": current_request().id}

    def response(self) -> Response:
        return json_response(self.body(), self.status, self.headers)


def is_triton_route(path: str) -> bool:
    return path == "/v2" or path.startswith("/v2/")


def as_triton_error(error: Exception) -> TritonError:
    """Maps an error to Triton's format. Every UnavailableError is a 503, and its reason code tells the cause."""
    api_error = as_api_error(error)
    if isinstance(error, ServerFullError):
        error = error.cause
    elif isinstance(error, NotConnectedError):
        error = retry_later_error("the server is starting or restarting", Reason.RESTARTING)
    elif isinstance(error, ServerConnectionError):
        error = interrupted_error("Triton stopped answering, and may be restarting")
    if isinstance(error, InvalidRequestError):
        return TritonError(400, str(error))
    if isinstance(error, PipelineNotFoundError):
        # Triton's own message starts with these words, and its clients' programs may look for them.
        message = str(error).removeprefix("Request for unknown model: ")
        return TritonError(404, f"Request for unknown model: {message}")
    if isinstance(error, UnavailableError):
        headers = {}
        if error.retry_after:
            headers["Retry-After"] = f"{error.retry_after:.0f}"
        return TritonError(503, format_error(error), headers)
    return TritonError(api_error.status, str(api_error), api_error.headers)
