"""Sends each job where its wait is least, and elsewhere when a replica refuses it or dies."""

import asyncio
import math
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from ...client import (
    InvalidRequestError,
    PipelineNotFoundError,
    Result,
    SdtritonError,
    ServerConnectionError,
    UnavailableError,
)
from ..errors import is_full
from .directory import Directory
from .replica import Job, Replica
from .shared_answer import SharedAnswer

T = TypeVar("T")

# How old an answer may be.
_LOAD_SECONDS, _STATUS_SECONDS, _PIPELINES_SECONDS = 0.1, 0.5, 5
# How long one slow replica may hold up a question to all.
_PATIENCE_SECONDS = 1
# The job itself may be what kills them.
_MAX_DEATHS = 2


class Replicas:
    def __init__(self, urls: Sequence[str], service: str | None = None) -> None:
        self._directory = Directory(urls, service)

    async def generate(self, job: Job) -> Result:
        replicas = [each for each in await self._directory.listed() if each.url not in job.lost_on]
        failures: list[SdtritonError] = []
        while replica := await self._choose(replicas, job.pipeline, failures):
            replicas.remove(replica)
            try:
                return await replica.generate(job)
            except (UnavailableError, ServerConnectionError, PipelineNotFoundError) as error:
                if isinstance(error, ServerConnectionError) or "send the request again" in str(error):
                    job.lost_on.add(replica.url)
                if len(job.lost_on) >= _MAX_DEATHS or any(
                    word in str(error) for word in ("cancelled", "deadline passed")
                ):
                    raise
                failures.append(error)
        raise min(failures, key=_least_hopeless, default=ServerConnectionError("There is no replica"))

    async def pipelines(self, wanted: Callable[[Collection[str]], object] | None = None) -> dict[str, dict[str, Any]]:
        """Each one's description. If `wanted` accepts the names that were last seen, nobody is waited for."""
        replicas = await self._directory.listed()
        if wanted and (pipelines := _pipelines_of(replicas)):
            with suppress(PipelineNotFoundError):
                wanted(pipelines)
                for replica in replicas:
                    replica.status.refresh(_PIPELINES_SECONDS)
                return pipelines
        reports = await _ask_all([replica.status for replica in replicas], _STATUS_SECONDS)
        if not (pipelines := _pipelines_of(replicas)) and all(isinstance(each, SdtritonError) for each in reports):
            raise ServerConnectionError("No replica answers")
        return pipelines

    async def status(self) -> dict[str, Any]:
        replicas = await self._directory.listed()
        answers = await _ask_all([replica.status for replica in replicas], _STATUS_SECONDS)
        reports = [
            {"url": replica.url, **({"ready": False, "error": str(each)} if isinstance(each, Exception) else each)}
            for replica, each in zip(replicas, answers, strict=True)
        ]
        loads = [[pipeline["load"] for pipeline in report.get("pipelines", {}).values()] for report in reports]
        # The pipelines on one device report one queue.
        totals = {
            key: round(sum(max((load[key] for load in each), default=0) for each in loads), 2)
            for key in ("queued", "backlog_seconds")
        }
        return {"ready": any(report["ready"] for report in reports), **totals, "replicas": reports}

    async def find_job(self, job_id: str, cancel: bool) -> dict[str, Any]:
        """Asks every replica, since the job may have come through another gateway."""
        pipelines = await self.pipelines(wanted=len)
        questions = [each.find_job(name, job_id, cancel) for each in self._directory.known for name in pipelines]
        found, failure = [], None
        tasks = [asyncio.ensure_future(question) for question in questions]
        for task in tasks:
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
        for answer in asyncio.as_completed(tasks):
            try:
                found.append(await answer)
            except InvalidRequestError:
                raise
            except SdtritonError as error:
                failure = error
            if found and "step" in found[-1]:
                break
        if failure and not found:
            raise failure
        return min(found, key=_most_telling, default={"job_id": job_id, "state": "unknown"})

    async def close(self) -> None:
        await asyncio.gather(*(replica.close() for replica in self._directory.known))

    async def _choose(self, replicas: list[Replica], pipeline: str, failures: list[SdtritonError]) -> Replica | None:
        if len(replicas) == 1 and not failures:
            return replicas[0]
        waits = {}
        loads = await _ask_all([replica.load(pipeline) for replica in replicas], _LOAD_SECONDS)
        for replica, load in zip(replicas, loads, strict=True):
            if isinstance(load, SdtritonError):
                failures.append(load)
            elif load["closed"]:
                failures.append(UnavailableError(load["closed"]))
            else:
                waits[replica] = replica.predicted_wait(pipeline, load), replica.open_jobs
        return min(waits, key=waits.__getitem__, default=None)


async def _ask_all(questions: list[SharedAnswer[T]], max_age: float) -> list[T | SdtritonError]:
    """Once one has answered, those that are slow count as down."""
    tasks = [question.refresh(max_age) for question in questions]
    while pending := [task for task in tasks if not task.done()]:
        has_answer = any(task.done() and not isinstance(task.result(), SdtritonError) for task in tasks)
        youngest = min(question.age for question, task in zip(questions, tasks, strict=True) if task in pending)
        if has_answer and youngest >= _PATIENCE_SECONDS:
            break
        timeout = _PATIENCE_SECONDS - youngest if has_answer else None
        await asyncio.wait(pending, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
    return [task.result() if task.done() else ServerConnectionError("It is slow to answer") for task in tasks]


def _pipelines_of(replicas: list[Replica]) -> dict[str, dict[str, Any]]:
    return {name: details for replica in replicas for name, details in replica.pipelines.items()}


def _least_hopeless(error: SdtritonError) -> tuple[bool, bool, float]:
    seconds = error.retry_after if isinstance(error, UnavailableError) else None
    return not is_full(error), isinstance(error, PipelineNotFoundError), seconds or math.inf


def _most_telling(progress: dict[str, Any]) -> tuple[bool, ...]:
    """A job that was sent on is known to two replicas."""
    return "step" not in progress, progress["state"] == "unknown", progress["state"] == "failed"
