"""Who may ask: the key, and the checks that keep another site's page out. They come before any body is read."""

import hashlib
import hmac
import ipaddress
import re
from dataclasses import dataclass, field

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .bodies import MAX_BODY_BYTES, too_large
from .errors import ApiError

# Nobody can register a name under these.
_PRIVATE_SUFFIXES = (".localhost", ".local", ".internal", ".home.arpa", ".svc")
_POLICY = "default-src 'self'; img-src 'self' blob: data:; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
_DOCS_POLICY = f"{_POLICY}; script-src 'self' 'unsafe-inline'; style-src 'self' 'unsafe-inline'"


@dataclass(frozen=True)
class Access:
    key: str | None = field(default=None, repr=False)
    # Public names by which a gateway without a key may be called.
    host_names: tuple[str, ...] = ()


class Guard:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)

        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                reply = MutableHeaders(scope=message)
                reply["Content-Security-Policy"] = _DOCS_POLICY if scope["path"] == "/docs" else _POLICY
                reply["X-Content-Type-Options"] = "nosniff"
                reply.setdefault("Cache-Control", "no-cache")
                if message["status"] >= 400 and "transfer-encoding" in headers:
                    # Otherwise the rest of a body of any length would be read, to reach the next request.
                    reply["Connection"] = "close"
            await send(message)

        refusal = self._find_refusal(scope, headers)
        await (refusal.response() if refusal else self._app)(scope, receive, send_with_policy)

    def _find_refusal(self, scope: Scope, headers: Headers) -> ApiError | None:
        if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            return too_large()
        if scope["method"] not in ("GET", "HEAD") and _is_from_another_site(headers):
            return ApiError(403, "cross_site", "Another site's page may not use this server; call it from your backend")
        if self._access.key:
            if scope["path"].startswith("/v1/") and not _has_key(headers, self._access.key):
                message = (
                    "The key is missing or wrong; send the server's SDTRITON_API_KEY as `Authorization: Bearer KEY`"
                )
                return ApiError(401, "invalid_api_key", message, headers={"WWW-Authenticate": "Bearer"})
        elif not self._is_own_name(headers.get("host", "")):
            message = "The server doesn't know this host name; set SDTRITON_API_KEY, or name it with --allow-host"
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


def _is_from_another_site(headers: Headers) -> bool:
    """A browser sends the first only over TLS or to loopback, and other programs send neither."""
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    return "origin" in headers and headers["origin"].partition("://")[2].lower() != headers.get("host", "").lower()


def _has_key(headers: Headers, key: str) -> bool:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    # As digests, so that not even the key's length shows in the time.
    digests = (hashlib.sha256(text.encode()).digest() for text in (given.strip(), key))
    return hmac.compare_digest(*digests) and scheme.lower() == "bearer"
