"""Resolves the name of a headless Kubernetes service to the addresses of its pods."""

import asyncio
import socket
from urllib.parse import urlsplit

from ..client.address import Address, local_url


async def look_up(address: Address) -> list[str]:
    """Returns a URL for each IP address of the host name. There are none if no pod is ready or DNS is down."""
    parts = urlsplit(f"//{address.target}")
    try:
        found = await asyncio.get_running_loop().getaddrinfo(parts.hostname, parts.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    scheme = "grpc" if address.grpc else "http"
    socket_addresses = [entry[4] for entry in found]
    return sorted({local_url(scheme, str(each[0]), int(each[1])) for each in socket_addresses})
