"""Who may ask: the key, and the checks that keep another site's page out. They come before any body is read."""

import hashlib
import hmac
import ipaddress
import re
from dataclasses import dataclass, field

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .errors import ApiError, as_api_error
from .http.bodies import MAX_BODY_BYTES, too_large
from .http.proxies import path_prefix, public_host
from .triton_api.errors import as_triton_error, is_triton_route

# Nobody can register a name under these.
_PRIVATE_SUFFIXES = (".localhost", ".local", ".internal", ".home.arpa", ".svc")
# All else needs the key. These say nothing of the server's work, but for a picture's link, which can't be guessed.
_OPEN_ROUTES = re.compile(r"/(health/(live|ready)|docs|openapi\.json|(page|docs-files|pictures)/[\w.-]+)?")
POLICY = "default-src 'self'; img-src 'self' blob: data:; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"


@dataclass(frozen=True)
class Access:
    key: str | None = field(default=None, repr=False)
    # Public names by which a gateway without a key may be called.
    host_names: tuple[str, ...] = ()


def error_response(path: str, error: Exception) -> Response:
    """In the shape that the callers of that route expect."""
    return (as_triton_error if is_triton_route(path) else as_api_error)(error).response()


class Guard:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        scope = _as_routed(scope, headers)

        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                reply = MutableHeaders(scope=message)
                reply.setdefault("Content-Security-Policy", POLICY)
                reply["X-Content-Type-Options"] = "nosniff"
                reply.setdefault("Cache-Control", "no-cache")
                if message["status"] >= 400 and "transfer-encoding" in headers:
                    # Otherwise the rest of a body of any length would be read, to reach the next request.
                    reply["Connection"] = "close"
            await send(message)

        refusal = self._find_refusal(scope, headers)
        await (error_response(scope["path"], refusal) if refusal else self._app)(scope, receive, send_with_policy)

    def _find_refusal(self, scope: Scope, headers: Headers) -> ApiError | None:
        if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            return too_large()
        if scope["method"] != "GET" and _is_from_another_site(headers):
            return ApiError(403, "cross_site", "Another site's page may not use this server; call it from your backend")
        if self._access.key:
            if not _OPEN_ROUTES.fullmatch(scope["path"]) and not _has_key(headers, self._access.key):
                message = (
                    "The key is missing or wrong; send the server's SDTRITON_API_KEY as `Authorization: Bearer KEY`"
                )
                return ApiError(401, "invalid_api_key", message, headers={"WWW-Authenticate": "Bearer"})
        elif not self._is_own_name(headers.get("host", "")):
            message = "The server doesn't know this host name; name it with --allow-host, or use a gateway with a key"
            return ApiError(403, "unknown_host", message)
        return None

    def _is_own_name(self, host: str) -> bool:
        """Any site can point its own name at this machine, and its page then counts as one of ours."""
        name = re.sub(r":\d*$", "", host).strip("[]").removesuffix(".").lower()
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return "." not in name or name.endswith(_PRIVATE_SUFFIXES) or name in self._access.host_names
        return True


def _as_routed(scope: Scope, headers: Headers) -> Scope:
    """HEAD is a GET, whose body uvicorn leaves out. A proxy may have left its prefix in, and a caller a slash."""
    path, prefix = scope["path"], path_prefix(headers)
    if prefix and f"{path}/".startswith(f"{prefix}/"):
        path = path.removeprefix(prefix)
    # A job's id may end in a slash.
    if not path.startswith("/v1/jobs/"):
        path = path.removesuffix("/") or "/"
    return {**scope, "path": path, "method": "GET" if scope["method"] == "HEAD" else scope["method"]}


def _is_from_another_site(headers: Headers) -> bool:
    """A browser sends the first only over TLS or to loopback, and other programs send neither."""
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    return "origin" in headers and headers["origin"].partition("://")[2].lower() != public_host(headers).lower()


def _has_key(headers: Headers, key: str) -> bool:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    # As digests, so that not even the key's length shows in the time.
    digests = (hashlib.sha256(text.encode()).digest() for text in (given.strip(), key))
    return hmac.compare_digest(*digests) and scheme.lower() == "bearer"
