"""Runs a request on one of a pipeline's public models: the ensemble, `<name>_stream` or `<name>_jobs`."""

import asyncio
import base64
import json
import secrets
from collections.abc import AsyncGenerator, Mapping
from typing import Any

import numpy as np

from ...client.fields import FIELDS, GROUP_PARAMETER, NAME_PATTERN, unknown_input_error
from ...client.progress import ProgressThrottle, progress_at
from ...client.schemas import JobState, LoraList, PipelineDescription
from ...client.transport import Tensors
from ..context import GatewayContext
from ..errors import bad_request
from ..inputs import check_prompt
from ..jobs.stored_jobs import StoredJobs
from ..keys.limits import unknown_model_error, visible_loras
from ..log.record import current_request
from ..replicas.dispatcher import JobDispatcher
from ..replicas.job import DispatchedJob
from ..replicas.updates import JobUpdates
from .requests import InferRequest

# The outputs of each public model, by the suffix of its name.
_OUTPUTS = {"": ("image", "info"), "stream": ("image", "info"), "jobs": ("info",)}
# A job's progress changes no more often than this.
_PROGRESS_POLL_SECONDS = 0.1


async def infer(context: GatewayContext, model: str, request: InferRequest) -> Tensors:
    """Runs a request that has one response, and returns its outputs."""
    pipeline, suffix = _split_model_name(model)
    if suffix == "stream":
        raise bad_request(f"'{model}' is decoupled, so it answers only on generate_stream, or over gRPC")
    for output in request.outputs or ():
        if output not in _OUTPUTS[suffix]:
            raise bad_request(f"unexpected inference output '{output[:40]}' for model '{model}'")
    if suffix == "jobs":
        outputs = await context.pool.query_jobs_model(pipeline, request.tensors, current_request().caller)
        _hide_other_keys_loras(outputs)
        if context.stored_jobs:
            await _add_stored_jobs(context.stored_jobs, request.tensors, outputs)
        return outputs
    return await _generate(context.dispatcher, _make_job(pipeline, request))


async def stream(context: GatewayContext, model: str, request: InferRequest) -> AsyncGenerator[dict[str, bytes], None]:
    """Runs a request of one row, and yields the outputs of each response. Only `<name>_stream` has more than one."""
    pipeline, suffix = _split_model_name(model)
    if suffix != "stream":
        yield first_row(await infer(context, model, request))
        return
    job = _make_job(pipeline, request)
    updates = JobUpdates[Mapping[str, Any] | None]()
    job.on_progress = updates.put
    job.progress_seconds = _PROGRESS_POLL_SECONDS
    if np.any(job.tensors.get("previews", 0) > 0):
        job.on_preview = lambda preview: updates.put_preview(0, {"preview": preview})
    call = asyncio.ensure_future(_generate(context.dispatcher, job))
    # None marks the end of the job.
    call.add_done_callback(lambda _: updates.put(None))
    throttle, seconds_left = ProgressThrottle(), 0.0
    try:
        while update := await updates.get():
            if preview := update.get("preview"):
                progress = progress_at(preview, job.job_id, seconds_left)
                yield {"progress": json.dumps(progress).encode(), "preview": base64.b64encode(preview.data)}
            elif throttle.should_send(update):
                seconds_left = update["seconds_left"]
                yield {"progress": json.dumps(update).encode()}
        outputs = first_row(await call)
        yield {**outputs, "progress": json.dumps(JobState(job_id=job.job_id, state="done")).encode()}
    finally:
        call.cancel()


def _hide_other_keys_loras(outputs: Tensors) -> None:
    for row, info in enumerate(outputs["info"][:, 0]):
        if names := json.loads(info).get("loras"):
            outputs["info"][row, 0] = json.dumps(LoraList(loras=visible_loras(current_request().key, names))).encode()


async def _add_stored_jobs(stored_jobs: StoredJobs, inputs: Tensors, outputs: Tensors) -> None:
    """Answers the rows of a query that are about stored jobs, which Triton doesn't know by these ids."""
    for row, info in enumerate(outputs["info"][:, 0]):
        answer = json.loads(info)
        if answer.get("state") == "unknown" and (job := await stored_jobs.find(answer["job_id"])):
            if "action" in inputs and inputs["action"][row, 0] == b"cancel":
                job = await stored_jobs.cancel(job)
            outputs["info"][row, 0] = json.dumps(await stored_jobs.describe(job)).encode()


def first_row(tensors: Tensors) -> dict[str, bytes]:
    return {name: tensor[0, 0] for name, tensor in tensors.items()}


def _split_model_name(model: str) -> tuple[str, str]:
    """Splits a public model's name into its pipeline and its suffix, which is "stream", "jobs" or empty."""
    pipeline, _, suffix = model.partition("_")
    if not NAME_PATTERN.fullmatch(pipeline) or suffix not in _OUTPUTS or model.endswith("_"):
        raise bad_request(f"'{model[:80]}' is private, or no model's name; call a pipeline, or its _jobs or _stream")
    return pipeline, suffix


async def _generate(dispatcher: JobDispatcher, job: DispatchedJob) -> Tensors:
    def check(served: Mapping[str, PipelineDescription]) -> None:
        if job.pipeline not in served:
            raise unknown_model_error(job.pipeline)
        check_prompt("prompt" in job.tensors, served[job.pipeline])

    await dispatcher.check_request(job.request, check)
    return await dispatcher.generate(job)


def _make_job(pipeline: str, request: InferRequest) -> DispatchedJob:
    """Checks a request's inputs, and makes the job for it."""
    tensors = dict(request.tensors)
    if unknown := tensors.keys() - FIELDS.keys():
        raise bad_request(f"unexpected inference input: {unknown_input_error(unknown.pop())}")
    _add_job_id_and_seeds(tensors)
    is_image_in_json = request.wants("image") and not request.is_binary("image")
    if is_image_in_json and b"binary" in tensors.get("output_encoding", np.array([])).flatten().tolist():
        raise bad_request("output_encoding is binary, which JSON can't carry; leave it out, or ask for binary data")
    group = request.parameters.get(GROUP_PARAMETER)
    if not (isinstance(group, str) and group.isascii()):
        group = None
    return DispatchedJob(pipeline, tensors, current_request(), group)


def _add_job_id_and_seeds(tensors: Tensors) -> None:
    """Fills in a `job_id`, for a disconnect to cancel the job by, and seeds, so that a retry gives the same images."""
    # A wrong shape is left for Triton to reject.
    rows = max((len(np.atleast_1d(tensor)) for tensor in tensors.values()), default=1)
    job_ids = np.full((rows, 1), secrets.token_hex(16).encode(), object)
    _fill_unset(tensors, "job_id", job_ids, unset=b"")
    seeds = np.array([secrets.randbelow(2**53) for _ in range(rows)], np.int64).reshape(rows, 1)
    _fill_unset(tensors, "seed", seeds, unset=-1)


def _fill_unset(tensors: Tensors, name: str, defaults: np.ndarray, unset: Any) -> None:
    """Uses `defaults` for an input that is missing, and for each of its rows that holds the value `unset`."""
    given = tensors.get(name)
    if given is None:
        tensors[name] = defaults
    # An input of another type or shape is left for Triton to reject.
    elif (given.dtype, given.shape) == (defaults.dtype, defaults.shape):
        tensors[name] = np.where(given == unset, defaults, given)
