"""Turns any error into the status and the body that WebUI's callers expect."""

from starlette.exceptions import HTTPException
from starlette.responses import Response

from ..errors import ApiError, as_api_error, json_response
from ..log.record import current_request


def is_webui_route(path: str) -> bool:
    return path == "/sdapi" or path.startswith("/sdapi/")


def unknown_name_error(name: str, problem: str) -> ApiError:
    """The error for a field or an option whose name is the caller's own text, which must stay out of the log."""
    return ApiError(400, "unknown_parameter", f"{name[:60]!r} {problem}")


def webui_error_response(error: Exception) -> Response:
    api_error = as_api_error(error)
    status, message = api_error.status, str(api_error)
    if api_error.code in ("invalid_value", "unknown_parameter"):
        status = 422
    if isinstance(error, HTTPException):
        # The usual message points to /docs, which has none of these routes.
        message = f"{error.detail}; this server has only the parts of WebUI's API that docs/webui.md lists"
    # WebUI has the message in `detail` for some errors and in `errors` for others, and its callers read either.
    body = {"error": api_error.code, "detail": message, "body": "", "errors": message}
    return json_response({**body, "request_id": current_request().id}, status, api_error.headers)
