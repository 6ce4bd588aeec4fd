"""The responses for a stored job: its 202, and its result."""

import logging
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.responses import Response

from ...client import Result
from ..errors import DO_NOT_RETRY, ApiError, json_response
from ..http.proxies import path_prefix
from ..log.record import current_request
from ..openai_api.responses import images_response, links_to, wants_links
from ..pictures import Accept, picture_response
from ..store.job_queue import MAX_TRIES
from ..store.job_record import JobRecord
from ..store.store import Store
from .formats import read_error

# For a job that the store itself ended, by its state: the status, code and message.
_ERRORS = {
    "cancelled": (409, "cancelled", "cancelled"),
    "expired": (408, "deadline_passed", "deadline passed: the job was not done by its deadline, or before it expired"),
    "failed": (503, "unavailable", f"A process of the server died in each of this job's {MAX_TRIES} tries"),
}


def accepted_response(job: JobRecord, headers: Headers) -> Response:
    current_request().note(outcome="stored", pipeline=job.pipeline, job_id=job.job_id)
    location = f"{path_prefix(headers)}/v1/jobs/{quote(job.job_id, safe='')}"
    return json_response(job.summary(), 202, {"Location": location, "Preference-Applied": "respond-async"})


def pending_response(progress: dict[str, object]) -> Response:
    current_request().level = logging.DEBUG
    return json_response(progress, 202, {"Retry-After": "1"})


async def result_response(store: Store, job: JobRecord, headers: Headers) -> Response:
    """Returns what a caller who had waited for this job would have got. The job must have ended."""
    document = job.result
    if document is None or "error" in document:
        error = read_error(document) if document else ApiError(*_ERRORS[job.state])
        # It is the job that went wrong, and asking again would give the same.
        return json_response(error.body(job.request_id), error.status, DO_NOT_RETRY)

    pictures, response_format = document["pictures"], document["response_format"]
    accept = Accept(headers.get("accept", ""))
    asks_for_bytes = accept.prefers_picture and accept.allows_format(pictures[0]["info"]["output_format"])
    if document["wants_bytes"] or (asks_for_bytes and len(pictures) == 1):
        return picture_response(await _read_picture(store, pictures[0]))
    links = None
    if wants_links(response_format, headers):
        links = links_to([picture["file"] for picture in pictures], headers)
    if response_format == "url":
        results = [Result(b"", picture["info"]) for picture in pictures]
    else:
        results = [await _read_picture(store, picture) for picture in pictures]
    return images_response(results, links, response_format, job.pipeline, job.ended_at or 0)


async def _read_picture(store: Store, picture: dict) -> Result:
    file = await store.run(store.files.storage.read, picture["file"])
    if file is None:
        raise ApiError(404, "picture_gone", "This job's pictures have been deleted")
    return Result(file, picture["info"])
