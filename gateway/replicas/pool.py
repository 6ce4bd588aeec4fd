"""Queries all the replicas and merges their answers, so that callers see them as one server."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import numpy as np

from ...client import InvalidRequestError, PipelineNotFoundError, SdtritonError, ServerConnectionError
from ...client.caller import Caller
from ...client.schemas import PipelineDescription
from ...client.transport import NotConnectedError, Tensors, Transport
from ..errors import ApiError
from .cached_call import CachedCall, refresh_all
from .discovery import ReplicaDiscovery
from .replica import Replica

T = TypeVar("T")
# Takes the served pipelines by name, and raises if they can't serve a request, as when its pipeline is missing.
PipelineCheck = Callable[[Mapping[str, PipelineDescription]], object]

_MAX_STATUS_AGE_SECONDS = 0.5
_MAX_PIPELINES_AGE_SECONDS = 5


def no_replica_error() -> NotConnectedError:
    return NotConnectedError("There is no replica")


class ReplicaPool:
    """All the Triton servers behind a gateway. It answers queries about them; JobDispatcher sends them jobs."""

    def __init__(self, urls: Sequence[str], service: str | None = None) -> None:
        self.discovery = ReplicaDiscovery(urls, service)

    async def query_any(self, call: Callable[[Transport], Awaitable[T]]) -> T:
        """Makes a call on one replica after another, until one is up, has the model, and doesn't answer False."""
        replicas = await self.discovery.current_replicas()
        if not replicas:
            raise no_replica_error()
        if len(replicas) > 1:
            statuses = await _read_statuses(replicas)
            answering = [each for each, status in zip(replicas, statuses, strict=True) if isinstance(status, dict)]
            replicas = answering or replicas[:1]
        for replica in replicas[:-1]:
            with suppress(ServerConnectionError, PipelineNotFoundError):
                if answer := await replica.query(call):
                    return answer
        return await replicas[-1].query(call)

    async def query_jobs_model(self, pipeline: str, tensors: Tensors, caller: Caller) -> Tensors:
        """Sends a request to every replica's `<pipeline>_jobs` model, and returns the best answer for each row."""

        def infer(triton: Transport) -> Awaitable[Tensors]:
            return triton.infer(f"{pipeline}_jobs", tensors, caller.as_parameters())

        # This brings `known_replicas` up to date.
        await self.discovery.current_replicas()
        calls = [CachedCall(partial(replica.query, infer)) for replica in self.discovery.known_replicas]
        answers = await refresh_all(calls, max_age=0)
        infos_by_replica = [answer["info"][:, 0] for answer in answers if isinstance(answer, dict)]
        if not infos_by_replica:
            errors = [answer for answer in answers if isinstance(answer, SdtritonError)]
            # An error that a replica sent says more than a failure to reach one.
            raise min(errors, key=lambda error: isinstance(error, ServerConnectionError), default=no_replica_error())
        rows = [min(infos, key=_rank_info) for infos in zip(*infos_by_replica, strict=True)]
        return {"info": np.array(rows, object)[:, None]}

    async def pipelines(self, check: PipelineCheck | None = None) -> dict[str, PipelineDescription]:
        """Returns the description of each pipeline that any replica serves, by name.

        If the pipelines that were last seen pass `check`, it returns those at once, and refreshes them meanwhile.
        Otherwise it asks the replicas, since a reload may have just changed them.
        """
        replicas = await self.discovery.current_replicas()
        if check and (pipelines := _last_seen_pipelines(replicas)):
            with suppress(SdtritonError, ApiError):
                check(pipelines)
                for replica in replicas:
                    replica.status.refresh(_MAX_PIPELINES_AGE_SECONDS)
                return pipelines
        statuses = await refresh_all([replica.status for replica in replicas], max_age=0)
        pipelines = _last_seen_pipelines(replicas)
        if not pipelines and all(isinstance(status, SdtritonError) for status in statuses):
            raise NotConnectedError("No replica answers")
        return pipelines

    async def recent_pipelines(self) -> dict[str, PipelineDescription]:
        """As `pipelines`, but it takes those that were last seen, if there are any."""
        return await self.pipelines(check=lambda served: None)

    async def status(self) -> dict[str, Any]:
        """Returns the body of `/v1/status`: the total load, and each replica's own status."""
        replicas = await self.discovery.current_replicas()
        statuses: list[dict[str, Any]] = []
        for replica, status in zip(replicas, await _read_statuses(replicas), strict=True):
            if isinstance(status, SdtritonError):
                statuses.append({"url": replica.url, "ready": False, "error": str(status)})
            else:
                statuses.append({"url": replica.url, **status})
        return {
            "ready": any(status["ready"] for status in statuses),
            "queued": _total_load(statuses, "queued"),
            "backlog_seconds": _total_load(statuses, "backlog_seconds"),
            "replicas": statuses,
        }

    async def find_job(self, job_id: str, cancel: bool, caller: Caller, pipelines: Iterable[str]) -> dict[str, Any]:
        """Returns a job's progress, after cancelling the job if `cancel` is set.

        It queries these pipelines on every replica, since the job may have come through another gateway.
        """
        tasks = [
            asyncio.ensure_future(replica.find_job(pipeline, job_id, cancel, caller))
            for replica in self.discovery.known_replicas
            for pipeline in pipelines
        ]
        for task in tasks:
            task.add_done_callback(_mark_error_as_seen)
        found, last_error = [], None
        for task_result in asyncio.as_completed(tasks):
            try:
                progress = await task_result
            except InvalidRequestError:
                raise
            except SdtritonError as error:
                last_error = error
                continue
            found.append(progress)
            if _is_unfinished(progress):
                break
        if last_error and not found:
            raise last_error
        return min(found, key=_rank_progress, default={"job_id": job_id, "state": "unknown"})

    async def close(self) -> None:
        await asyncio.gather(*(replica.close() for replica in self.discovery.known_replicas))


async def _read_statuses(replicas: list[Replica]) -> list[dict[str, Any] | SdtritonError]:
    return await refresh_all([replica.status for replica in replicas], _MAX_STATUS_AGE_SECONDS)


def _last_seen_pipelines(replicas: list[Replica]) -> dict[str, PipelineDescription]:
    # The last to name a pipeline describes it, and a replica that is down may have missed a reload.
    replicas = sorted(replicas, key=lambda replica: replica.is_answering)
    return {name: description for replica in replicas for name, description in replica.pipelines.items()}


def _total_load(statuses: list[dict[str, Any]], key: str) -> float:
    """Sums one figure of the load over the replicas."""
    total = 0
    for status in statuses:
        # The pipelines on one device all report the same queue, so a replica counts only once.
        total += max((pipeline["load"][key] for pipeline in status.get("pipelines", {}).values()), default=0)
    return round(total, 2)


def _mark_error_as_seen(task: "asyncio.Future[Any]") -> None:
    """Keeps asyncio from logging the error of a task that nobody waits for any more."""
    if not task.cancelled():
        task.exception()


def _is_unfinished(progress: dict[str, Any]) -> bool:
    return "step" in progress


def _rank_progress(progress: dict[str, Any]) -> tuple[bool, bool, bool]:
    """A sort key for what the replicas say of one job: unfinished first, then ended, then failed, then unknown.

    Two replicas know a job that was sent on from one to the other, and the first has it as failed.
    """
    return not _is_unfinished(progress), progress["state"] == "unknown", progress["state"] == "failed"


def _rank_info(info: bytes) -> tuple[float, ...]:
    """A sort key for the answers of `<pipeline>_jobs`, each of which is a job's progress, a load or a list of LoRAs."""
    answer = json.loads(info)
    if "loras" in answer:
        return (-len(answer["loras"]),)
    if "state" in answer:
        return _rank_progress(answer)
    # The load that a new job would meet is the lightest among the replicas that take requests.
    return bool(answer["closed"]), answer["backlog_seconds"]
