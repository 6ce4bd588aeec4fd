"""Access control: the API key, and the checks that keep other sites' pages out. All run before a body is read."""

import ipaddress
import re
from collections.abc import Iterable
from dataclasses import dataclass

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .errors import ApiError, as_api_error
from .http.bodies import MAX_BODY_BYTES, body_too_large_error
from .http.credentials import basic_credentials, bearer_token
from .http.proxies import path_prefix, public_host
from .keys.cache import KeyCache
from .log.record import current_request
from .store.keys import DEFAULT_API_KEY, ApiKey
from .torchserve_api.errors import is_torchserve_route, torchserve_error_response
from .triton_api.errors import as_triton_error, is_triton_route
from .webui_api.errors import is_webui_route, webui_error_response

# Nobody can register a name under these.
_PRIVATE_SUFFIXES = (".localhost", ".local", ".internal", ".home.arpa", ".svc")
# Every other route needs the key. These reveal nothing of the server's work, but for images, whose links are secret.
_KEYLESS_ROUTES = re.compile(r"/(health/(live|ready)|ping|docs|openapi\.json|(page|docs-files|pictures)/[\w.-]+)?")
CONTENT_SECURITY_POLICY = (
    "default-src 'self'; img-src 'self' blob: data:; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
)


@dataclass(frozen=True)
class AccessConfig:
    """Says who may call a gateway: whoever has a key, or if there are none, whoever uses a known host name."""

    # None for a port that never asks for a key.
    keys: KeyCache | None = None
    # Public names by which a gateway without keys may be called.
    host_names: tuple[str, ...] = ()


def parse_host_names(hosts: Iterable[str]) -> tuple[str, ...]:
    """Returns the bare name of each host. Users paste whole addresses, such as `https://example.com:8080/`."""
    return tuple(re.sub(r"^\w+://|(:\d+)?/?$", "", host).lower() for host in hosts)


def error_response(path: str, error: Exception) -> Response:
    """Returns the response for an error, in the format that the callers of that path expect."""
    if is_triton_route(path):
        return as_triton_error(error).response()
    if is_torchserve_route(path):
        return torchserve_error_response(error)
    if is_webui_route(path):
        return webui_error_response(error)
    return as_api_error(error).response()


class AccessMiddleware:
    """ASGI middleware that rejects the requests that aren't allowed, and adds security headers to every response."""

    def __init__(self, app: ASGIApp, access: AccessConfig) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        scope = _normalize_scope(scope, headers)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                response_headers = MutableHeaders(scope=message)
                response_headers.setdefault("Content-Security-Policy", CONTENT_SECURITY_POLICY)
                response_headers["X-Content-Type-Options"] = "nosniff"
                response_headers.setdefault("Cache-Control", "no-cache")
                if message["status"] >= 400 and "transfer-encoding" in headers:
                    # Otherwise the rest of a body of any length would be read, to reach the next request.
                    response_headers["Connection"] = "close"
            await send(message)

        try:
            self._check_request(scope, headers)
        except ApiError as error:
            await error_response(scope["path"], error)(scope, receive, send_with_headers)
        else:
            await self._app(scope, receive, send_with_headers)

    def _check_request(self, scope: Scope, headers: Headers) -> None:
        """Raises unless the request may go on, and records whose it is."""
        keys, takes_basic = self._access.keys, is_webui_route(scope["path"])
        if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            raise body_too_large_error()
        # A browser remembers Basic credentials, and sends them for any site's page. So there even a GET is refused.
        if (scope["method"] != "GET" or takes_basic) and _is_from_another_site(headers):
            raise ApiError(403, "cross_site", "Another site's page may not use this server; call it from your backend")
        if keys and keys.are_required:
            if not _KEYLESS_ROUTES.fullmatch(scope["path"]):
                authenticate = _authenticate_basic if takes_basic else _authenticate_bearer
                current_request().identify(authenticate(headers, keys))
        elif self._is_known_host(headers.get("host", "")):
            current_request().identify(DEFAULT_API_KEY)
        else:
            message = "The server doesn't know this host name; name it with --allow-host, or use a gateway with a key"
            raise ApiError(403, "unknown_host", message)

    def _is_known_host(self, host: str) -> bool:
        """Returns whether the Host header is an IP address, a private name, or a name that was allowed.

        This stops DNS rebinding: any site can point its own name at this machine, and its page then counts as ours.
        """
        name = re.sub(r":\d*$", "", host).strip("[]").removesuffix(".").lower()
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return "." not in name or name.endswith(_PRIVATE_SUFFIXES) or name in self._access.host_names
        return True


def _normalize_scope(scope: Scope, headers: Headers) -> Scope:
    """Returns the scope to route by: with no proxy's prefix, no trailing slash, and GET in place of HEAD."""
    path, prefix = scope["path"], path_prefix(headers)
    if prefix and f"{path}/".startswith(f"{prefix}/"):
        path = path.removeprefix(prefix)
    # A job's id may end in a slash.
    if not path.startswith("/v1/jobs/"):
        path = path.removesuffix("/") or "/"
    method = scope["method"]
    if method == "HEAD":
        # uvicorn still leaves the response's body out.
        method = "GET"
    return {**scope, "path": path, "method": method}


def _is_from_another_site(headers: Headers) -> bool:
    """Returns whether a browser sent the request for another site's page.

    A browser sends Sec-Fetch-Site only over TLS or to loopback, so Origin is the fallback. Other programs send neither.
    """
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    return "origin" in headers and headers["origin"].partition("://")[2].lower() != public_host(headers).lower()


def _authenticate_basic(headers: Headers, keys: KeyCache) -> ApiKey:
    """The key is the password, or if there is none, the user name. A bearer token works too."""
    user, password = basic_credentials(headers)
    if (secret := password or user or bearer_token(headers)) and (key := keys.find(secret)):
        return key
    message = "The key is missing or wrong; send it as the password of Basic credentials, with any user name"
    raise ApiError(401, "invalid_api_key", message, headers={"WWW-Authenticate": 'Basic realm="sdtriton"'})


def _authenticate_bearer(headers: Headers, keys: KeyCache) -> ApiKey:
    if (secret := bearer_token(headers)) and (key := keys.find(secret)):
        return key
    message = (
        "The key is missing or wrong; send your key, or the server's SDTRITON_API_KEY, as `Authorization: Bearer KEY`"
    )
    raise ApiError(401, "invalid_api_key", message, headers={"WWW-Authenticate": "Bearer"})
