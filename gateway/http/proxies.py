"""Works out the gateway's address as its caller sees it, which a reverse proxy changes.

Any caller could send these headers, so they decide only what that caller is told.
"""

import re

from starlette.datastructures import Headers

_HOST = re.compile(r"[\w.:\[\]-]{1,260}", re.ASCII)
_PREFIX = re.compile(r"(/[\w.~%-]+){1,20}", re.ASCII)


def public_url(headers: Headers) -> str:
    """Returns the gateway's base URL, with no trailing slash."""
    scheme = "https" if _forwarded(headers, "proto").lower() == "https" else "http"
    return f"{scheme}://{public_host(headers)}{path_prefix(headers)}"


def public_host(headers: Headers) -> str:
    host = _forwarded(headers, "host")
    return host if _HOST.fullmatch(host) else headers.get("host", "localhost")


def path_prefix(headers: Headers) -> str:
    """Returns the path under which a proxy serves the gateway, such as `/images`, or an empty string."""
    prefix = _forwarded(headers, "prefix").rstrip("/")
    return prefix if _PREFIX.fullmatch(prefix) else ""


def _forwarded(headers: Headers, name: str) -> str:
    """Reads `X-Forwarded-NAME`, or else the standard `Forwarded`. Of several proxies, the first faces the caller."""
    if given := headers.get(f"x-forwarded-{name}"):
        return given.partition(",")[0].strip()
    found = re.search(rf'(?:^|;)\s*{name}="?([^";\s]+)', headers.get("forwarded", "").partition(",")[0], re.IGNORECASE)
    return found[1] if found else ""
