"""Which replicas there are: those that were named, and those that a headless service's name now stands for."""

import asyncio
from collections.abc import Sequence

from ...client.transport import Address
from ..lookup import look_up
from .cached_call import SharedAnswer
from .replica import Replica

_LOOKUP_SECONDS = 2


class Directory:
    def __init__(self, urls: Sequence[str], service: str | None) -> None:
        for url in filter(None, [*urls, service]):
            Address.parse(url)
        self._urls, self._service = list(dict.fromkeys(urls)), service
        self._listed = self._urls
        self._replicas = {url: Replica(url) for url in self._urls}
        self._lookup = SharedAnswer(self._look_up)

    @property
    def known(self) -> list[Replica]:
        """With those that have left the service but still have jobs, as one that drains does."""
        return list(self._replicas.values())

    async def listed(self) -> list[Replica]:
        if self._service:
            is_stale = self._lookup.age > 5 * _LOOKUP_SECONDS
            lookup = self._lookup.refresh(_LOOKUP_SECONDS if self._listed else 0)
            if is_stale or not self._listed:
                await asyncio.wait([lookup], timeout=_LOOKUP_SECONDS)
        return [self._replicas[url] for url in self._listed]

    async def _look_up(self) -> None:
        assert self._service
        if not (urls := await look_up(Address.parse(self._service))):
            # Those last seen can say for themselves.
            return
        self._replicas |= {url: Replica(url) for url in urls if url not in self._replicas}
        # Not those that leave only now, since a job may have chosen one already.
        left = [each for each in self.known if each.url not in (*self._listed, *urls) and not each.open_jobs]
        self._listed = list(dict.fromkeys([*self._urls, *urls]))
        for replica in left:
            del self._replicas[replica.url]
        await asyncio.gather(*(replica.close() for replica in left))
