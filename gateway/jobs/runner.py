"""Takes stored jobs from the queue and runs them, as many at once as the replicas have room for."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress

from ...client import SdtritonError, UnavailableError
from ...client.schemas import PipelineDescription
from ..errors import is_overloaded
from ..keys.cache import KeyCache
from ..keys.meter import UsageMeter
from ..log.outages import OutageLog
from ..replicas.dispatcher import JobDispatcher
from ..replicas.pool import ReplicaPool
from ..store.job_queue import LEASE_SECONDS, NextJob
from ..store.keys import ApiKey
from ..store.store import Store
from .attempt import Attempt, log_job
from .turns import Turns

_MAX_RUNNING = 64
# Of the running jobs' photos and pictures together. One job may be larger.
_MAX_RUNNING_BYTES = 256 * 2**20
# How often the store is read for jobs that other gateways have taken in.
_POLL_SECONDS = 0.5
_RENEW_SECONDS = 0.5
_MAX_PAUSE_SECONDS = 5
_STOP_SECONDS = 3


class JobRunner:
    """It runs one more job at once after each success, and fewer after a rejection, as TCP finds a link's capacity."""

    def __init__(
        self, store: Store, keys: KeyCache, meter: UsageMeter, pool: ReplicaPool, dispatcher: JobDispatcher
    ) -> None:
        self._store, self._keys, self._meter, self._pool, self._dispatcher = store, keys, meter, pool, dispatcher
        self._running: dict[Attempt, asyncio.Future[None]] = {}
        self._limit = 2
        self._paused_until = 0.0
        self._turns = Turns()
        self._changed = asyncio.Event()
        self._is_stopping = False
        self._saving = OutageLog("Saving a stored job's result")

    def wake(self) -> None:
        """Has it look for jobs now, unless it has no room for one."""
        if self._is_stopping or self._has_room():
            self._changed.set()

    async def keep_starting_jobs(self) -> None:
        """Returns once `stop` has been called."""
        outages = OutageLog("Starting stored jobs")
        while not self._is_stopping:
            self._changed.clear()
            with outages.attempt():
                while not self._is_stopping and self._has_room() and await self._start_next():
                    pass
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._changed.wait(), _POLL_SECONDS)

    async def keep_leases(self) -> None:
        """Renews this gateway's leases, and queues again the jobs of gateways that have died."""
        outages = OutageLog("Renewing the stored jobs' leases")
        while True:
            with outages.attempt():
                await self._renew_leases()
                # After the database has been down, the other gateways need time to renew theirs.
                if time.monotonic() > outages.failed_at + LEASE_SECONDS:
                    await self._recover_jobs()
            await asyncio.sleep(_RENEW_SECONDS)

    async def stop(self, starting: "asyncio.Future[None]") -> None:
        """Gives the running jobs back to the queue, with no try counted. `starting` runs `keep_starting_jobs`."""
        self._is_stopping = True
        self.wake()
        await asyncio.wait([starting], timeout=_STOP_SECONDS)
        for attempt in self._running:
            attempt.stop()
        if self._running:
            await asyncio.wait(self._running.values(), timeout=_STOP_SECONDS)

    def _has_room(self) -> bool:
        jobs = [attempt.job for attempt in self._running]
        if time.monotonic() < self._paused_until or any(job.interruptions for job in jobs):
            return False
        return len(jobs) < self._limit and sum(job.size for job in jobs) < _MAX_RUNNING_BYTES

    async def _start_next(self) -> bool:
        """Returns whether it started a job."""
        if not await self._store.run(self._store.queue.has_queued):
            return False
        pipelines = await self._open_pipelines()
        next_jobs = await self._store.run(self._store.queue.next_by_owner, pipelines)
        keys = self._keys_that_may_run(next_jobs)
        if not keys:
            return False
        key = self._turns.choose(keys)
        # A job that has been interrupted runs alone, so that if it is the cause, it takes no other with it again.
        if next_jobs[key.id].interruptions and self._running:
            return False
        job = await self._store.run(self._store.queue.claim, next_jobs[key.id])
        if job is None:
            return False
        attempt = Attempt(job, key, self._store, self._dispatcher, self._saving)
        run = self._run(attempt, pipelines[job.pipeline], self._turns.start(key))
        self._running[attempt] = asyncio.ensure_future(run)
        return True

    async def _open_pipelines(self) -> dict[str, PipelineDescription]:
        """A job whose pipeline isn't being served waits for it."""
        with suppress(SdtritonError):
            if self._running or (await self._pool.status())["ready"]:
                return await self._pool.recent_pipelines()
        return {}

    def _keys_that_may_run(self, next_jobs: Mapping[str, NextJob]) -> list[ApiKey]:
        """The jobs of a key that has used up its day's seconds wait for the next day."""
        keys = filter(None, map(self._keys.with_id, next_jobs))
        return [key for key in keys if self._meter.has_quota(key)]

    async def _run(self, attempt: Attempt, description: PipelineDescription, expected_seconds: float) -> None:
        try:
            await attempt.run(description)
        finally:
            del self._running[attempt]
            self._turns.end(attempt.record.key, expected_seconds, attempt.record.fields.get("device_seconds", 0))
            self._adapt(attempt.put_off_by)
            self.wake()

    def _adapt(self, put_off_by: Exception | None) -> None:
        if put_off_by is None:
            self._limit = min(_MAX_RUNNING, self._limit + 1)
            self._paused_until = 0
            return
        seconds = 1.0
        if isinstance(put_off_by, UnavailableError) and is_overloaded(put_off_by):
            self._limit = max(1, len(self._running))
            seconds = min(_MAX_PAUSE_SECONDS, put_off_by.retry_after or 1)
        self._paused_until = time.monotonic() + seconds

    async def _renew_leases(self) -> None:
        if attempts := {attempt.job.lease: attempt for attempt in self._running}:
            held = await self._store.run(self._store.queue.renew, list(attempts))
            for lease in attempts.keys() - held:
                attempts[lease].stop()

    async def _recover_jobs(self) -> None:
        for job in await self._store.run(self._store.queue.recover):
            log_job(job, self._keys, "failed" if job.has_ended else "retrying", "gateway_died")
