"""Load balancing and retries: runs a job on the best replica, and again if that one rejects it or dies."""

import asyncio
import math
import random
import time
from collections.abc import Callable, Mapping

from ...client import PipelineNotFoundError, SdtritonError, ServerConnectionError, UnavailableError
from ...client.errors import Reason, deadline_passed_error, interrupted_error
from ...client.schemas import PipelineDescription
from ...client.transport import Tensors, is_interruption
from ..errors import is_overloaded
from ..keys.limits import apply_limits, unknown_model_error, visible_pipelines
from ..keys.meter import UsageMeter
from ..log.record import RequestRecord
from .cached_call import refresh_all
from .floods import FloodGuard
from .job import DispatchedJob
from .pool import PipelineCheck, ReplicaPool, no_replica_error
from .replica import Replica
from .restarts import RestartTracker
from .usage import UsageCollector

_MAX_LOAD_AGE_SECONDS = 0.1
# A job fails once this many servers have died under it, since the job itself may be what kills them.
_MAX_INTERRUPTIONS = 2
_RESTART_POLL_SECONDS = 0.5
# How long after its arrival a job that is rejected for overload may still be sent again.
_MAX_OVERLOAD_WAIT_SECONDS = 600


class JobDispatcher:
    """Sends each job to the replica where its predicted wait is shortest, and fails over to the others."""

    def __init__(self, pool: ReplicaPool, meter: UsageMeter, retries: bool = True) -> None:
        """Without `retries`, a job never waits to be sent again, so it fails as it would in Triton itself."""
        self._pool = pool
        self._meter = meter
        self._usage = UsageCollector(meter)
        self._floods = FloodGuard()
        self._retries = retries
        self.restarts = RestartTracker()

    async def check_request(
        self, request: RequestRecord, check: PipelineCheck, runs_now: bool = True
    ) -> dict[str, PipelineDescription]:
        """Call it once for a request, before its jobs. It returns the pipelines that the request's key may use.

        It raises what `check` does for those, if the key has no quota left, or if the request is to run now and the key
        is flooding the server. It waits out a restart.
        """

        def check_visible(served: Mapping[str, PipelineDescription]) -> None:
            check(visible_pipelines(request.key, served))

        self._meter.require_quota(request.key)
        if runs_now:
            self._floods.check(request.key)
        while True:
            try:
                pipelines = await self._pool.pipelines(check_visible)
                check_visible(pipelines)
                return visible_pipelines(request.key, pipelines)
            except ServerConnectionError as error:
                if not (self._retries and self.restarts.should_wait_after(error)):
                    raise
            await asyncio.sleep(_RESTART_POLL_SECONDS)

    async def generate(self, job: DispatchedJob, is_sibling_admitted: Callable[[], bool] = lambda: False) -> Tensors:
        """Runs the job and returns its outputs. It waits out a restart.

        A rejection for overload is final, unless this job was admitted before, or another job of the same request was.
        Then it waits and tries again, since the request's own jobs may be what fills the queue.
        """
        job.request.note(pipeline=job.pipeline, **job.prompts)
        job.tensors = apply_limits(job.request.key, job.pipeline, job.tensors)
        while True:
            try:
                return await self._try_each_replica(job)
            except PipelineNotFoundError:
                # The replica's message lists its pipelines, some of which may be other keys'.
                raise unknown_model_error(job.pipeline) from None
            except (UnavailableError, ServerConnectionError) as error:
                job.is_rejected = is_overloaded(error)
                seconds = self._seconds_before_retry(job, error, is_sibling_admitted())
                if seconds is None:
                    if isinstance(error, UnavailableError) and job.is_rejected and not job.request.is_stored:
                        self._floods.record(job.request.key, error)
                    raise
            await asyncio.sleep(min(seconds, job.deadline_at - time.monotonic()))
            if time.monotonic() >= job.deadline_at:
                raise deadline_passed_error()
            job.is_rejected = False

    async def _try_each_replica(self, job: DispatchedJob) -> Tensors:
        """Tries each replica at most once, the least busy first. If all fail, it raises the error to retry on."""
        untried = await self._pool.discovery.current_replicas()
        errors: list[SdtritonError] = []
        replica: Replica | None
        # A lone replica's load is not read first, unless it may be on its way down and would lose the job again.
        if len(untried) == 1 and not job.interruptions:
            replica = untried[0]
        else:
            replica = await _choose_replica(untried, job.pipeline, errors)
        while replica:
            untried.remove(replica)
            try:
                return await self._usage.generate(replica, job)
            except (UnavailableError, ServerConnectionError, PipelineNotFoundError) as error:
                self.restarts.record(error)
                if is_interruption(error):
                    job.interruptions += 1
                    if job.request.is_stored:
                        # The store counts its tries.
                        raise interrupted_error("a process died while it had this job") from error
                    job.request.note(retried=True)
                has_ended = error.reason in (Reason.CANCELLED, Reason.DEADLINE_PASSED)
                if has_ended or job.interruptions >= _MAX_INTERRUPTIONS:
                    raise
                errors.append(error)
            replica = await _choose_replica(untried, job.pipeline, errors)
        raise min(errors, key=_rank_for_retry, default=no_replica_error())

    def _seconds_before_retry(
        self, job: DispatchedJob, error: SdtritonError, is_sibling_admitted: bool
    ) -> float | None:
        """Returns how long to wait before trying the replicas again, or None if the job has failed."""
        if not self._retries or job.interruptions >= _MAX_INTERRUPTIONS:
            return None
        if self.restarts.should_wait_after(error) and not job.request.is_stored:
            return _RESTART_POLL_SECONDS
        was_admitted = job.interruptions > 0 or is_sibling_admitted
        if isinstance(error, UnavailableError) and is_overloaded(error) and was_admitted:
            seconds = (error.retry_after or 1) * random.uniform(1, 1.25)
            give_up_at = min(job.arrival + _MAX_OVERLOAD_WAIT_SECONDS, job.deadline_at)
            if job.request.is_stored or time.monotonic() + seconds < give_up_at:
                return seconds
        return None


async def _choose_replica(replicas: list[Replica], pipeline: str, errors: list[SdtritonError]) -> Replica | None:
    """Returns the replica with the shortest predicted wait. For each that is down or closed, it adds to `errors`."""
    ranks: dict[Replica, tuple[float, int]] = {}
    loads = await refresh_all([replica.load(pipeline) for replica in replicas], _MAX_LOAD_AGE_SECONDS)
    for replica, load in zip(replicas, loads, strict=True):
        if isinstance(load, SdtritonError):
            errors.append(load)
        elif load["closed"]:
            # During a rolling upgrade, a replica of the last release sends neither of these keys.
            reason, retry_after = Reason(load.get("closed_reason")), load.get("retry_after")
            errors.append(UnavailableError(load["closed"], reason, retry_after))
        else:
            ranks[replica] = (replica.predicted_wait(pipeline, load), replica.open_jobs)
    return min(ranks, key=lambda replica: ranks[replica], default=None)


def _rank_for_retry(error: SdtritonError) -> tuple[bool, bool, float]:
    """A sort key for the replicas' errors: overload first, a missing pipeline last, and then the shortest delay."""
    retry_after = math.inf
    if isinstance(error, UnavailableError) and error.retry_after:
        retry_after = error.retry_after
    return not is_overloaded(error), isinstance(error, PipelineNotFoundError), retry_after
