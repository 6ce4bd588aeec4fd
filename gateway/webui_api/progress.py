"""Answers `progress`. Triton is asked only then, so a request that nobody follows costs no polling."""

import asyncio
from typing import Any

import pybase64

from ...client import SdtritonError
from ..log.record import current_request
from ..replicas.pool import ReplicaPool
from .callers import OpenRequest

# Clients take 0 to mean that nothing is running.
_LEAST_PROGRESS = 0.01


async def describe_progress(request: OpenRequest | None, pool: ReplicaPool, with_preview: bool) -> dict[str, Any]:
    state = {
        **dict.fromkeys(("skipped", "interrupted", "stopping_generation"), False),
        **dict.fromkeys(("job_count", "job_no", "sampling_step", "sampling_steps"), 0),
        "job": "",
        "job_timestamp": "0",
    }
    body = {"progress": 0.0, "eta_relative": 0.0, "state": state, "current_image": None, "textinfo": None}
    if request is None:
        return body
    jobs = await asyncio.gather(*(_ask_for_progress(request, job_id, pool) for job_id in request.job_ids))
    done = sum(job["state"] == "done" for job in jobs)
    running = [job for job in jobs if "step" in job]
    share = (done + sum(job["step"] / max(1, job["steps"]) for job in running)) / request.count
    body["progress"] = max(_LEAST_PROGRESS, share)
    body["eta_relative"] = max((job["seconds_left"] for job in running), default=0.0)
    state |= {"job": request.pipeline, "job_timestamp": request.timestamp, "job_count": request.count, "job_no": done}
    if running:
        state |= {"sampling_step": running[0]["step"], "sampling_steps": running[0]["steps"]}
    if with_preview and request.preview:
        body["current_image"] = pybase64.b64encode_as_string(request.preview)
    return body


async def _ask_for_progress(request: OpenRequest, job_id: str, pool: ReplicaPool) -> dict[str, Any]:
    if job_id in request.completed_job_ids:
        return {"state": "done"}
    try:
        return await pool.find_job(job_id, False, current_request().caller, [request.pipeline])
    except SdtritonError:
        # While Triton restarts, the request waits to be sent again.
        return {"state": "unknown"}
