"""The other gateways behind one load balancer. A picture's download may reach any, and only one has it."""

import asyncio
import re
from contextlib import suppress

import aiohttp

from ...client.transport import Address
from ..lookup import look_up

# On a peer's request, so that it is not passed on again.
FROM_PEER_HEADER = "X-From-Peer"
_PICTURE_NAME = re.compile(r"[0-9a-f]{32}\.[a-z]{3,4}")
_SECONDS = 10


class Peers:
    def __init__(self, url: str) -> None:
        """Each address of this URL's host name is one."""
        self._address = Address.parse(url)

    async def find_picture(self, name: str) -> bytes | None:
        if not _PICTURE_NAME.fullmatch(name):
            return None
        urls = await look_up(self._address)
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(_SECONDS)) as session:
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
