"""Puts a waiting caller's images in the store, from where any gateway serves them under `/pictures`."""

import asyncio
import time

from ...client import Result
from ..log.outages import OutageLog
from ..store.errors import StoreError
from ..store.files import new_picture_name
from ..store.store import Store

# A store that is down costs a response this long, and is then left alone for a while.
_TIMEOUT_SECONDS = 10
_PAUSE_SECONDS = 10


class LinkMaker:
    """If the store fails, images get no links, and are sent in the response rather than lost."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._outages = OutageLog("Storing pictures for their links")

    async def store(self, results: list[Result], was_requested: bool) -> list[str] | None:
        """Returns the images' names in the store, or None if they couldn't be stored."""
        if not was_requested and time.monotonic() < self._outages.failed_at + _PAUSE_SECONDS:
            return None
        files = {new_picture_name(result.info["output_format"]): result.data for result in results}
        with self._outages.attempt():
            try:
                await asyncio.wait_for(
                    self._store.run(self._store.files.add_links, files, was_requested), _TIMEOUT_SECONDS
                )
            except asyncio.TimeoutError:
                raise StoreError(f"The store did not answer within {_TIMEOUT_SECONDS} s") from None
            return list(files)
        return None
