"""Every failure, as the status and the body that Triton's clients expect."""

from typing import NamedTuple

from starlette.responses import Response

from ...client.errors import InvalidRequestError, PipelineNotFoundError, ServerConnectionError, UnavailableError
from ...client.transport import NotConnectedError
from ..errors import as_api_error, json_response


class TritonError(NamedTuple):
    status: int
    message: str
    headers: dict[str, str] | None = None

    def response(self) -> Response:
        return json_response({"error": self.message}, self.status, self.headers)


def is_triton_route(path: str) -> bool:
    return path == "/v2" or path.startswith("/v2/")


def as_triton_error(error: Exception) -> TritonError:
    """All that a caller may try again is a 503, and is told apart by its words."""
    if isinstance(error, InvalidRequestError):
        return TritonError(400, str(error))
    if isinstance(error, PipelineNotFoundError):
        prefix = "" if "unknown model" in str(error) else "Request for unknown model. "
        return TritonError(404, f"{prefix}{error}")
    if isinstance(error, NotConnectedError):
        error = UnavailableError("the server is starting or restarting; retry after 5 s")
    elif isinstance(error, ServerConnectionError):
        error = UnavailableError("Triton stopped answering, and may be restarting; send the request again")
    if isinstance(error, UnavailableError):
        return TritonError(503, str(error), {"Retry-After": f"{error.retry_after:.0f}"} if error.retry_after else None)
    api_error = as_api_error(error)
    return TritonError(503 if api_error.status == 429 else api_error.status, str(api_error), api_error.headers)
