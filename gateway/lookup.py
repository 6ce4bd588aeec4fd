"""From a headless service's name to its pods."""

import asyncio
import socket
from urllib.parse import urlsplit

from ..client.transport import Address, local_url


async def look_up(address: Address) -> list[str]:
    """A URL for each address of its host name. None of them, if no pod is ready or the resolver is down."""
    parts = urlsplit(f"//{address.target}")
    try:
        found = await asyncio.get_running_loop().getaddrinfo(parts.hostname, parts.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    scheme = "grpc" if address.grpc else "http"
    return sorted({local_url(scheme, str(each[4][0]), int(each[4][1])) for each in found})
