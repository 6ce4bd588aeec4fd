"""Keeps the images that responses link to, until they are downloaded from `/pictures`."""

import secrets

from cachetools import Cache, TTLCache

LINK_TTL_SECONDS = 3600
_MAX_REQUESTED_BYTES = 512 * 2**20
_MAX_UNREQUESTED_BYTES = 128 * 2**20


class LinkedImageStore:
    """Holds image files in memory, under names that can't be guessed. When it is full, the oldest are evicted."""

    def __init__(self, max_bytes: int = _MAX_REQUESTED_BYTES, ttl_seconds: float = LINK_TTL_SECONDS) -> None:
        self._requested: TTLCache[str, bytes] = TTLCache(max_bytes, ttl_seconds, getsizeof=len)
        # A response with no `response_format` has a link beside the image itself. Such links have a cache of their own,
        # so that they never evict one that a caller asked for.
        self._unrequested: TTLCache[str, bytes] = TTLCache(_MAX_UNREQUESTED_BYTES, ttl_seconds, getsizeof=len)

    def add(self, file: bytes, extension: str, was_requested: bool = True) -> str:
        """Stores a file and returns its name. A file that is larger than the whole cache counts as evicted at once."""
        name = f"{secrets.token_hex(16)}.{extension}"
        cache = self._requested if was_requested else self._unrequested
        if len(file) <= cache.maxsize:
            cache[name] = file
        return name

    def get(self, name: str) -> bytes | None:
        for cache in (self._requested, self._unrequested):
            cache.expire()
            if name in cache:
                # `cache[name]` would count as a use, and a newer image would then be evicted before this one.
                return Cache.__getitem__(cache, name)
        return None
