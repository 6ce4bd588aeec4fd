"""Fetches a linked image from another gateway. Behind a load balancer a download may reach any, and only one has it."""

import asyncio
import re
from contextlib import suppress

import aiohttp

from ...client.address import Address
from ..lookup import look_up

# This marks a request from a peer, so that it is not passed on again.
FROM_PEER_HEADER = "X-From-Peer"
_IMAGE_NAME = re.compile(r"[0-9a-f]{32}\.[a-z]{3,4}")
_TIMEOUT_SECONDS = 10


class PeerGateways:
    """The gateways that share a load balancer. Each IP address of the host name in `url` is one of them."""

    def __init__(self, url: str) -> None:
        self._address = Address.parse(url)

    async def find_image(self, name: str) -> bytes | None:
        """Queries all the peers at once, and returns the file from the first that has it."""
        if not _IMAGE_NAME.fullmatch(name):
            return None
        urls = await look_up(self._address)
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(_TIMEOUT_SECONDS)) as session:
            downloads = [asyncio.ensure_future(_download(session, f"{url}/pictures/{name}")) for url in urls]
            try:
                for download in asyncio.as_completed(downloads):
                    if file := await download:
                        return file
            finally:
                for unfinished in downloads:
                    unfinished.cancel()
        return None


async def _download(session: aiohttp.ClientSession, url: str) -> bytes | None:
    with suppress(aiohttp.ClientError, asyncio.TimeoutError):
        async with session.get(url, headers={FROM_PEER_HEADER: "1"}, allow_redirects=False) as response:
            if response.status == 200:
                return await response.read()
    return None
