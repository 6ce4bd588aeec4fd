"""Stores a request that has `Prefer: respond-async`."""

import asyncio
import hashlib
import json
import math
import re
import secrets
from collections.abc import Callable
from typing import NamedTuple

from starlette.datastructures import Headers

from ...client.errors import InvalidRequestError
from ...client.fields import DEFAULT_PRIORITY
from ...client.schemas import PipelineDescription
from ..errors import DO_NOT_RETRY, ApiError, as_api_error, bad_request
from ..http.parsing import Fields
from ..keys.cache import KeyCache
from ..keys.limits import apply_limits
from ..log.record import current_request
from ..openai_api.requests import OPENAI_SIZES, ImageRequest
from ..replicas.job import DispatchedJob, as_tensors
from ..store.errors import AlreadyExistsError
from ..store.job_record import JobRecord, NewJob
from ..store.store import Store
from .formats import write_request

_MAX_IDEMPOTENCY_KEY_CHARACTERS = 255
_ASYNC_PREFERENCE = re.compile(r"(^|,)\s*respond-async\s*($|[,;])", re.IGNORECASE)
# A PNG of noise takes this for each pixel, and a picture less.
_BYTES_PER_PIXEL = 3
# An edit may come back at its photo's size, and a PNG is up to this many times as large as a camera's JPEG.
_PNG_OVER_JPEG = 6


class Idempotency(NamedTuple):
    """A request's Idempotency-Key, and a hash of its fields, which a repeat must match."""

    key: str
    fingerprint: str


def asks_for_async(headers: Headers) -> bool:
    return any(map(_ASYNC_PREFERENCE.search, headers.getlist("prefer")))


async def read_idempotency(headers: Headers, fields: Fields, request: ImageRequest) -> Idempotency | None:
    key = headers.get("idempotency-key")
    if not key:
        return None
    if len(key) > _MAX_IDEMPOTENCY_KEY_CHARACTERS or not key.isprintable():
        raise bad_request(f"Idempotency-Key must be at most {_MAX_IDEMPOTENCY_KEY_CHARACTERS} printable characters")

    def fingerprint() -> str:
        # Of the fields and not the body, since a form has a new boundary each time.
        text = json.dumps(
            [request.is_edit, fields], sort_keys=True, default=lambda file: hashlib.sha256(file).hexdigest()
        )
        return hashlib.sha256(text.encode()).hexdigest()

    if any(isinstance(value, bytes) for value in request.inputs[0].values()):
        # Hashing a photo would hold up other requests.
        return Idempotency(key, await asyncio.to_thread(fingerprint))
    return Idempotency(key, fingerprint())


class JobSubmitter:
    """Its methods are for the current request's key."""

    def __init__(self, store: Store, keys: KeyCache, on_submitted: Callable[[], None]) -> None:
        self._store, self._keys, self._on_submitted = store, keys, on_submitted

    async def find_repeated(self, idempotency: Idempotency | None) -> JobRecord | None:
        """Returns the job that an earlier request with this Idempotency-Key stored."""
        if idempotency is None:
            return None
        owner = current_request().key.id
        job = await self._store.run(self._store.jobs.find_by_idempotency_key, owner, idempotency.key)
        if job and job.fingerprint != idempotency.fingerprint:
            message = "This Idempotency-Key was sent with another request; use a new one for each job"
            raise ApiError(422, "idempotency_key_reused", message)
        return job

    async def submit(
        self, request: ImageRequest, pipeline: str, description: PipelineDescription, idempotency: Idempotency | None
    ) -> JobRecord:
        """Returns once the job would survive a power cut. It fails for a repeat too, so then ask `find_repeated`."""
        new_job = _make_job(request, pipeline, description, idempotency)
        try:
            job = await self._store.run(self._store.jobs.add, new_job, self._keys.has_several)
        except AlreadyExistsError:
            message = f"job_id {new_job.job_id!r} belongs to a stored job; delete that one, or use another id"
            raise ApiError(409, "job_exists", message, "job_id", DO_NOT_RETRY) from None
        self._on_submitted()
        return job


def _make_job(
    request: ImageRequest, pipeline: str, description: PipelineDescription, idempotency: Idempotency | None
) -> NewJob:
    record, values = current_request(), request.inputs[0]
    if request.is_streamed:
        raise bad_request("stream can't be set with Prefer: respond-async; leave one out", "stream")
    job_id = request.job_id or secrets.token_hex(16)
    if not job_id.isprintable() or job_id.endswith("/result") or {".", ".."} & set(job_id.split("/")):
        message = (
            "job_id goes into the job's URL, so it must be printable, and not end in /result or have a part . or .."
        )
        raise bad_request(message, "job_id")
    try:
        first_image = DispatchedJob(pipeline, as_tensors(values), record)
    except InvalidRequestError as error:
        raise request.translate_error(as_api_error(error), description) from error
    record.note(pipeline=pipeline, **first_image.prompts)
    apply_limits(record.key, pipeline, first_image.tensors)
    document, photos = write_request(request, record.span.traceparent)
    return NewJob(
        owner=record.key.id,
        job_id=job_id,
        request_id=record.id,
        pipeline=pipeline,
        priority=values.get("priority", max(DEFAULT_PRIORITY, record.key.max_priority)),
        image_count=len(request.inputs),
        request=document,
        photos=photos,
        expected_picture_bytes=len(request.inputs) * _guess_picture_bytes(request, description),
        deadline=values.get("deadline"),
        idempotency_key=idempotency.key if idempotency else None,
        fingerprint=idempotency.fingerprint if idempotency else None,
    )


def _guess_picture_bytes(request: ImageRequest, description: PipelineDescription) -> int:
    values, (native_width, native_height) = request.inputs[0], description["native_size"]
    pixels = values.get("width", native_width) * values.get("height", native_height)
    # A larger size is either enlarged to, as OpenAI's are, or rejected when the job runs.
    max_pixels = max(math.prod(description["max_size"]), *map(math.prod, OPENAI_SIZES))
    size = _BYTES_PER_PIXEL * min(abs(pixels), max_pixels)
    if "mask_image" in values or values.get("restore_size"):
        size = max(size, _PNG_OVER_JPEG * len(values.get("init_image", b"")))
    return size
