"""The gateway's copy of the API keys."""

import logging
import time

from ..errors import ApiError
from ..store.keys import DEFAULT_API_KEY, ApiKey, KeyTable, hash_secret

# While the database is down, the keys that were last read hold for this long. One may have been revoked since.
_MAX_AGE_SECONDS = 600

_log = logging.getLogger("sdtriton")


class KeyCache:
    """One thread calls `refresh`, and any may read."""

    def __init__(self, table: KeyTable, default_secret: str | None) -> None:
        """`default_secret` is SDTRITON_API_KEY."""
        self._table = table
        self._default_by_hash = {hash_secret(default_secret): DEFAULT_API_KEY} if default_secret else {}
        # Once it is true it stays so, whatever is revoked or deleted.
        self.are_required = bool(default_secret)
        self._take(table.all())

    @property
    def has_several(self) -> bool:
        return len(self._by_hash) > 1

    def find(self, secret: str) -> ApiKey | None:
        """It goes by the secret's hash, so the time that it takes reveals nothing of any secret."""
        key = self._by_hash.get(hash_secret(secret))
        if key is not DEFAULT_API_KEY and time.monotonic() > self._read_at + _MAX_AGE_SECONDS:
            raise ApiError(503, "store_unavailable", "The server can't read its keys", headers={"Retry-After": "30"})
        return key

    def with_id(self, key_id: str) -> ApiKey | None:
        """Returns None if it has been revoked."""
        return self._by_id.get(key_id)

    def refresh(self) -> None:
        before = self._by_id
        self._take(self._table.all())
        for key_id in before.keys() - self._by_id.keys():
            _log.info("The key %s was revoked", before[key_id].name)
        for key_id, key in self._by_id.items():
            if key != before.get(key_id):
                _log.info("The key %s was %s", key.name, "changed" if key_id in before else "added")

    def _take(self, keys: list[ApiKey]) -> None:
        in_use = [key for key in keys if not key.revoked_at]
        self._by_hash = {key.secret_hash: key for key in in_use} | self._default_by_hash
        self._by_id = {key.id: key for key in (*in_use, DEFAULT_API_KEY)}
        self._read_at = time.monotonic()
        self.are_required = self.are_required or bool(keys)
