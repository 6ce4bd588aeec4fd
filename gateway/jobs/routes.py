"""The routes under `/v1/jobs`. A handler's name and docstring show in /openapi.json."""

import asyncio
import logging
from typing import Any, get_args

from fastapi import APIRouter, Request
from starlette.responses import Response

from ..errors import ApiError, as_api_error, bad_request, json_response
from ..keys.limits import visible_pipelines
from ..log.record import current_request
from ..openai_api.schema import ASKS_FOR_KEY, ERROR_RESPONSES, IMAGE_RESPONSES, Jobs
from ..replicas.pool import ReplicaPool
from ..store.errors import StoreError
from ..store.job_record import UNFINISHED_STATES, EndState, JobRecord
from ..store.keys import DEFAULT_API_KEY
from ..store.store import Store
from .responses import pending_response, result_response
from .stored_jobs import StoredJobs

_MAX_PAGE = 1000
# The store's states, by what `state=` may ask for.
_STATE_FILTERS = {"": (), "unfinished": UNFINISHED_STATES, **{state: (state,) for state in get_args(EndState)}}


def job_routes(stored_jobs: StoredJobs, pool: ReplicaPool, store: Store) -> APIRouter:
    router = APIRouter(prefix="/v1/jobs", tags=["Jobs and load"], responses=ERROR_RESPONSES, dependencies=ASKS_FOR_KEY)

    async def require_stored(job_id: str) -> JobRecord:
        job = await stored_jobs.find(job_id)
        if job is None:
            raise _not_found_error(job_id, "stored job")
        current_request().note(job_id=job_id, pipeline=job.pipeline)
        return job

    @router.get("", response_model=Jobs)
    async def list_jobs(state: str = "", limit: str = "100", after: str = "") -> Response:
        """Lists the key's stored jobs. `state` is `unfinished` or a state that jobs end in; `after` is a `job_id`."""
        if state not in _STATE_FILTERS:
            raise bad_request(f"state must be one of {', '.join(filter(None, _STATE_FILTERS))}", "state")
        if not (limit.isdecimal() and len(limit) < 10 and 1 <= int(limit) <= _MAX_PAGE):
            raise bad_request(f"limit must be from 1 to {_MAX_PAGE}", "limit")
        owner, count = current_request().key.id, int(limit)
        before = await require_stored(after) if after else None
        jobs = await store.run(store.jobs.page, owner, _STATE_FILTERS[state], before, count + 1)
        progress = await asyncio.gather(*map(stored_jobs.read_progress, jobs[:count]))
        data = [job.summary() | each for job, each in zip(jobs, progress, strict=False)]
        last_id = data[-1]["job_id"] if data else None
        return json_response({"object": "list", "data": data, "has_more": len(jobs) > count, "last_id": last_id})

    @router.get("/{job_id:path}/result", response_class=Response, responses=IMAGE_RESPONSES)
    async def get_result(job_id: str, request: Request) -> Response:
        """Returns the body and the status that waiting for a stored job would have given, and 202 until then."""
        job = await require_stored(job_id)
        if job.has_ended:
            return await result_response(store, job, request.headers)
        return pending_response(await stored_jobs.describe(job))

    @router.post("/{job_id:path}/cancel")
    async def cancel_job(job_id: str) -> dict[str, Any]:
        """Cancels a job. The whole request that it belongs to fails with 409."""
        return await _find_any_job(stored_jobs, pool, job_id, cancel=True)

    @router.get("/{job_id:path}")
    async def get_progress(job_id: str) -> dict[str, Any]:
        """Returns the progress of a stored job, or of the request that was sent with this `job_id`."""
        progress = await _find_any_job(stored_jobs, pool, job_id, cancel=False)
        current_request().level = logging.DEBUG
        return progress

    @router.delete("/{job_id:path}")
    async def delete_job(job_id: str) -> dict[str, Any]:
        """Deletes a stored job and its pictures, and cancels it if it has not ended."""
        await store.run(store.jobs.delete, await require_stored(job_id))
        return {"job_id": job_id, "deleted": True}

    return router


async def _find_any_job(stored_jobs: StoredJobs, pool: ReplicaPool, job_id: str, cancel: bool) -> dict[str, Any]:
    """Looks in the store, and then among the jobs whose callers are waiting."""
    request, store_error = current_request(), None
    try:
        if job := await stored_jobs.find(job_id):
            return await stored_jobs.describe(await stored_jobs.cancel(job) if cancel else job)
    except StoreError as error:
        # A waiting caller's job needs no store.
        store_error = error
    pipelines = visible_pipelines(request.key, await pool.recent_pipelines())
    progress = await pool.find_job(job_id, cancel, request.caller, pipelines)
    if progress["state"] != "unknown":
        return progress
    if store_error:
        raise as_api_error(store_error)
    # Programs without a key of their own poll for `unknown` until their job has been admitted.
    if request.key is DEFAULT_API_KEY:
        return progress
    raise _not_found_error(job_id, "job")


def _not_found_error(job_id: str, kind: str) -> ApiError:
    """Another key's job gets the very same, so that no key can tell which ids the others use."""
    return ApiError(404, "job_not_found", f"This key has no {kind} {job_id[:200]!r}; it may have expired", "job_id")
