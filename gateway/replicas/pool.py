"""Sends each job where its wait is least; and elsewhere, or again, when a replica refuses it or dies."""

import asyncio
import json
import math
import random
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import numpy as np

from ...client import InvalidRequestError, PipelineNotFoundError, SdtritonError, ServerConnectionError, UnavailableError
from ...client.errors import Reason, deadline_passed_error
from ...client.transport import NotConnectedError, Tensors, Transport
from ..errors import is_full
from .cached_call import SharedAnswer
from .discovery import Directory
from .job import Job
from .replica import Replica
from .restarts import Restarts, is_death

T = TypeVar("T")

# How old an answer may be.
_LOAD_SECONDS, _STATUS_SECONDS, _PIPELINES_SECONDS = 0.1, 0.5, 5
# How long one slow replica may hold up a question to all.
_PATIENCE_SECONDS = 1
# The job itself may be what kills them.
_MAX_DEATHS = 2
# Between two looks at a server that is restarting.
_RESTART_POLL_SECONDS = 0.5
_LONGEST_WAIT_FOR_ROOM = 600


class Replicas:
    def __init__(self, urls: Sequence[str], service: str | None = None, reruns: bool = True) -> None:
        """Without `reruns`, a job fails as it would in Triton itself when a process dies."""
        self._directory, self._reruns = Directory(urls, service), reruns
        self.restarts = Restarts()

    async def generate(self, job: Job, is_any_accepted: Callable[[], bool] = lambda: False) -> Tensors:
        """Once the job or another of its request has been accepted, it waits for room: it may be in its own way."""
        while True:
            try:
                return await self._try_each(job)
            except (UnavailableError, ServerConnectionError) as error:
                job.is_refused = is_full(error)
                seconds = self._seconds_before_retry(job, error, is_any_accepted())
                if seconds is None:
                    raise
            await asyncio.sleep(min(seconds, job.due - time.monotonic()))
            if time.monotonic() >= job.due:
                raise deadline_passed_error()
            job.is_refused = False

    async def wait_for_pipelines(self, wanted: Callable[[Collection[str]], object]) -> dict[str, dict[str, Any]]:
        """As `pipelines`, but it waits out a restart."""
        while True:
            try:
                return await self.pipelines(wanted)
            except ServerConnectionError as error:
                if not (self._reruns and self.restarts.may_end(error)):
                    raise
            await asyncio.sleep(_RESTART_POLL_SECONDS)

    async def ask(self, question: Callable[[Transport], Awaitable[T]]) -> T:
        """The first replica's answer that is neither a failure nor false."""
        replicas = await self._directory.listed()
        if len(replicas) > 1:
            reports = await _ask_all([replica.status for replica in replicas], _STATUS_SECONDS)
            answering = [each for each, report in zip(replicas, reports, strict=True) if isinstance(report, dict)]
            replicas = answering or replicas[:1]
        for replica in replicas[:-1]:
            with suppress(ServerConnectionError, PipelineNotFoundError):
                if answer := await replica.ask(question):
                    return answer
        if not replicas:
            raise NotConnectedError("There is no replica")
        return await replicas[-1].ask(question)

    async def ask_jobs(self, pipeline: str, tensors: Tensors) -> Tensors:
        """A request to `<name>_jobs`. Each row gets the most telling of the replicas' answers."""
        await self._directory.listed()
        questions = [
            SharedAnswer(partial(replica.ask, lambda triton: triton.infer(f"{pipeline}_jobs", tensors)))
            for replica in self._directory.known
        ]
        answers = await _ask_all(questions, 0)
        infos = [answer["info"][:, 0] for answer in answers if isinstance(answer, dict)]
        if not infos:
            failures = [answer for answer in answers if isinstance(answer, SdtritonError)]
            raise min(failures, key=_is_unreachable, default=NotConnectedError("There is no replica"))
        rows = [min(row, key=lambda info: _most_telling(json.loads(info))) for row in zip(*infos, strict=True)]
        return {"info": np.array(rows, object)[:, None]}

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
            raise NotConnectedError("No replica answers")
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

    async def _try_each(self, job: Job) -> Tensors:
        replicas = await self._directory.listed()
        failures: list[SdtritonError] = []
        # A lone replica is asked nothing first, unless it may be on its way down and would take the job along again.
        is_alone = len(replicas) == 1 and not job.deaths
        replica = replicas[0] if is_alone else await self._choose(replicas, job.pipeline, failures)
        while replica:
            replicas.remove(replica)
            try:
                return await replica.generate(job)
            except (UnavailableError, ServerConnectionError, PipelineNotFoundError) as error:
                self.restarts.note(error)
                job.deaths += is_death(error)
                if job.deaths >= _MAX_DEATHS or error.reason in (Reason.CANCELLED, Reason.DEADLINE_PASSED):
                    raise
                failures.append(error)
            replica = await self._choose(replicas, job.pipeline, failures)
        raise min(failures, key=_least_hopeless, default=NotConnectedError("There is no replica"))

    def _seconds_before_retry(self, job: Job, error: SdtritonError, is_any_accepted: bool) -> float | None:
        """None if the job has failed."""
        if not self._reruns or job.deaths >= _MAX_DEATHS:
            return None
        if self.restarts.may_end(error):
            return _RESTART_POLL_SECONDS
        if isinstance(error, UnavailableError) and is_full(error) and (job.deaths or is_any_accepted):
            seconds = (error.retry_after or 1) * random.uniform(1, 1.25)
            if time.monotonic() + seconds < min(job.arrival + _LONGEST_WAIT_FOR_ROOM, job.due):
                return seconds
        return None

    async def _choose(self, replicas: list[Replica], pipeline: str, failures: list[SdtritonError]) -> Replica | None:
        waits = {}
        loads = await _ask_all([replica.load(pipeline) for replica in replicas], _LOAD_SECONDS)
        for replica, load in zip(replicas, loads, strict=True):
            if isinstance(load, SdtritonError):
                failures.append(load)
            elif load["closed"]:
                # During a rolling upgrade, a replica of the last release sends neither of these keys.
                reason, retry_after = Reason(load.get("closed_reason")), load.get("retry_after")
                failures.append(UnavailableError(load["closed"], reason, retry_after))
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


def _is_unreachable(error: SdtritonError) -> bool:
    return isinstance(error, ServerConnectionError)


def _least_hopeless(error: SdtritonError) -> tuple[bool, bool, float]:
    seconds = error.retry_after if isinstance(error, UnavailableError) else None
    return not is_full(error), isinstance(error, PipelineNotFoundError), seconds or math.inf


def _most_telling(progress: dict[str, Any]) -> tuple[float, ...]:
    """A job that was sent on is known to two replicas. Of their loads, it is the least of those that are open."""
    if "state" not in progress:
        return bool(progress["closed"]), progress["backlog_seconds"]
    return "step" not in progress, progress["state"] == "unknown", progress["state"] == "failed"
