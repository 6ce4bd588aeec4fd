"""Finds, describes and cancels the current request's key's stored jobs."""

import asyncio
from typing import Any

from ...client import SdtritonError
from ..log.record import current_request
from ..openai_api.requests import job_ids_for_each_image
from ..replicas.pool import ReplicaPool
from ..store.job_record import JobRecord
from ..store.store import Store

# A job's state is worth more than its progress, so a replica that is slow to give that is not waited for.
_PROGRESS_SECONDS = 2


class StoredJobs:
    """The store knows whether a job has ended, and Triton how far a running one has come."""

    def __init__(self, store: Store, pool: ReplicaPool) -> None:
        self._store, self._pool = store, pool

    async def find(self, job_id: str) -> JobRecord | None:
        return await self._store.run(self._store.jobs.find, current_request().key.id, job_id)

    async def cancel(self, job: JobRecord) -> JobRecord:
        """Returns the job as it then is. Whichever gateway is running it stops within a second."""
        return await self._store.run(self._store.jobs.cancel, job) or await self.find(job.job_id) or job

    async def describe(self, job: JobRecord) -> dict[str, Any]:
        """Returns the job's summary, and until it ends, the keys that any job's progress has."""
        if job.has_ended:
            return job.summary()
        progress = {"position": 0, "step": 0, "steps": None, "seconds_left": None}
        if job.state == "queued":
            progress["position"] = await self._store.run(self._store.jobs.count_ahead, job)
        return {**job.summary(), **progress, **await self.read_progress(job)}

    async def read_progress(self, job: JobRecord) -> dict[str, Any]:
        """Returns the progress of all its images together. It is empty unless Triton has the job."""
        if not job.lease:
            return {}
        caller = current_request().caller
        image_ids = job_ids_for_each_image(job.lease, job.image_count)
        queries = asyncio.gather(*(self._pool.find_job(each, False, caller, [job.pipeline]) for each in image_ids))
        try:
            images = await asyncio.wait_for(queries, _PROGRESS_SECONDS)
        except (SdtritonError, asyncio.TimeoutError):
            return {}
        unfinished = [image for image in images if "step" in image]
        done = sum(image["state"] == "done" for image in images)
        if not unfinished:
            return {"state": "finishing"} if done == len(images) else {}
        steps_each, states = unfinished[0]["steps"], {image["state"] for image in images}
        state = "denoising"
        if states <= {"queued", "unknown", "refused"}:
            state = "queued"
        elif states <= {"finishing", "done"}:
            state = "finishing"
        return {
            "state": state,
            "position": min(image["position"] for image in unfinished),
            "step": done * steps_each + sum(image["step"] for image in unfinished),
            "steps": len(images) * steps_each,
            "seconds_left": max(image["seconds_left"] for image in unfinished),
        }
