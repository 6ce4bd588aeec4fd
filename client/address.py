"""Servers' URLs: reading the ones that users type, and making ones for this machine."""

import ipaddress
import socket
from dataclasses import dataclass
from urllib.parse import urlsplit

from .errors import InvalidRequestError

DEFAULT_URL = "http://localhost:8000"


_DEFAULT_PORTS = {"http": 8000, "https": 443, "grpc": 8001, "grpcs": 443}


@dataclass(frozen=True)
class Address:
    """A server's URL, taken apart as tritonclient wants it."""

    url: str
    target: str
    grpc: bool
    tls: bool

    @classmethod
    def parse(cls, url: str) -> "Address":
        try:
            parts = urlsplit(url)
            port = parts.port or _DEFAULT_PORTS[parts.scheme]
            valid = parts.scheme in _DEFAULT_PORTS and parts.hostname
        except (KeyError, ValueError):
            valid = False
        if not valid:
            raise InvalidRequestError(f"{url!r} is not a server's URL; write http://HOST:PORT or grpc://HOST:PORT")
        host = f"[{parts.hostname}]" if ":" in str(parts.hostname) else parts.hostname
        grpc = parts.scheme.startswith("grpc")
        path = "" if grpc else parts.path.rstrip("/")
        return cls(url, f"{host}:{port}{path}", grpc, tls=parts.scheme.endswith("s"))


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def is_this_machine(host: str) -> bool:
    """Whether the host is loopback, this machine's name, or an address that a socket here can be bound to."""
    if is_loopback(host) or host == socket.gethostname():
        return True
    try:
        address = ipaddress.ip_address(host.strip("[]"))
        with socket.socket(socket.AF_INET6 if address.version == 6 else socket.AF_INET) as probe:
            probe.bind((str(address), 0))
    except (ValueError, OSError):
        return False
    return True


def local_url(scheme: str, bound_host: str, port: int) -> str:
    """Returns the URL at which a server that is bound to this host is reached from its own machine."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(bound_host, bound_host)
    if ":" in host:
        host = f"[{host}]"
    return f"{scheme}://{host}:{port}"
