"""Service discovery: keeps track of which replicas there are."""

import asyncio
from collections.abc import Sequence

from ...client.address import Address
from ..lookup import look_up
from .cached_call import CachedCall
from .replica import Replica

_LOOKUP_SECONDS = 2


class ReplicaDiscovery:
    """Lists the replicas that were named by URL, and those that a headless service's name now resolves to."""

    def __init__(self, urls: Sequence[str], service: str | None) -> None:
        # A wrong URL is reported now, and not at the first request.
        for url in filter(None, [*urls, service]):
            Address.parse(url)
        self._fixed_urls = list(dict.fromkeys(urls))
        self._service = service
        self._current_urls = self._fixed_urls
        self._replicas = {url: Replica(url) for url in self._fixed_urls}
        self._lookup = CachedCall(self._look_up_service)

    @property
    def known_replicas(self) -> list[Replica]:
        """The current replicas, and those that have left the service but still have jobs, as one that drains does."""
        return list(self._replicas.values())

    async def current_replicas(self) -> list[Replica]:
        """Returns the replicas that may get new jobs. It waits for a lookup only if it has no recent list."""
        if self._service:
            is_stale = self._lookup.age > 5 * _LOOKUP_SECONDS
            max_age = _LOOKUP_SECONDS if self._current_urls else 0
            lookup = self._lookup.refresh(max_age)
            if is_stale or not self._current_urls:
                await asyncio.wait([lookup], timeout=_LOOKUP_SECONDS)
        return [self._replicas[url] for url in self._current_urls]

    async def _look_up_service(self) -> None:
        """Adds the service's new replicas, and closes those that have left it and are idle."""
        assert self._service
        found_urls = await look_up(Address.parse(self._service))
        if not found_urls:
            # The resolver may be down. The replicas that were last seen are kept, and a call shows whether they are up.
            return
        self._replicas |= {url: Replica(url) for url in found_urls if url not in self._replicas}
        # One that leaves only now is kept until the next lookup, since a job may have chosen it already.
        kept_urls = {*self._current_urls, *found_urls}
        gone = [replica for replica in self.known_replicas if replica.url not in kept_urls and not replica.open_jobs]
        self._current_urls = list(dict.fromkeys([*self._fixed_urls, *found_urls]))
        for replica in gone:
            del self._replicas[replica.url]
        await asyncio.gather(*(replica.close() for replica in gone))
