"""All that a gateway does between requests: it runs stored jobs, sends webhooks, and deletes what has expired."""

import asyncio
import itertools
import threading

from ..keys.cache import KeyCache
from ..log.outages import OutageLog
from ..store.store import Store
from .attempt import log_job
from .runner import JobRunner
from .webhooks import WebhookSender

_EXPIRY_SECONDS = 1
_ROUNDS_BETWEEN_LINK_COUNTS = 10
_STOP_POLL_SECONDS = 0.1


class BackgroundWork:
    """It runs on the gateway's event loop."""

    def __init__(self, store: Store, keys: KeyCache, runner: JobRunner) -> None:
        self._store, self._keys, self._runner = store, keys, runner
        self._stopping = threading.Event()

    def stop(self) -> None:
        """Any thread may call this."""
        self._stopping.set()

    async def run(self) -> None:
        starting = asyncio.ensure_future(self._runner.keep_starting_jobs())
        loops = self._runner.keep_leases(), self._keep_expiring(), WebhookSender(self._store, self._keys).keep_sending()
        tasks = [starting, *map(asyncio.ensure_future, loops)]
        try:
            while not self._stopping.is_set():
                await asyncio.sleep(_STOP_POLL_SECONDS)
            await self._runner.stop(starting)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _keep_expiring(self) -> None:
        store, jobs, files = self._store, OutageLog("Expiring stored jobs"), OutageLog("Deleting expired files")
        for rounds in itertools.count():
            # The files come first. On a full disk they make the room that changing a job needs.
            with files.attempt():
                while await store.run(store.files.delete_expired):
                    pass
                if rounds % _ROUNDS_BETWEEN_LINK_COUNTS == 0:
                    await store.run(store.files.expire_excess_links)
            with jobs.attempt():
                while expired := await store.run(store.jobs.expire):
                    for job in expired:
                        if not job.has_ended:
                            log_job(job, self._keys, "expired", "deadline_passed")
            await asyncio.sleep(_EXPIRY_SECONDS)
