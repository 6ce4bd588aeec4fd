"""Carries out a request to a pipeline's public models: the ensemble, `<name>_stream` and `<name>_jobs`."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncGenerator, Collection
from typing import Any

import numpy as np

from ...client import PipelineNotFoundError
from ...client.fields import FIELDS, GROUP_PARAMETER, NAME_PATTERN, unknown_input_error
from ...client.transport import Tensors
from ..errors import invalid
from ..replicas import Job, Replicas
from .requests import Inference

_OUTPUTS = {"": ("image", "info"), "stream": ("image", "info"), "jobs": ("info",)}
# A job's progress changes no oftener.
_PROGRESS_SECONDS = 0.1
# Progress is sent when it changes, and this often besides.
_HEARTBEAT_SECONDS = 1


def split_public_model(model: str) -> tuple[str, str]:
    """The pipeline; and `stream`, `jobs` or nothing."""
    pipeline, _, front = model.partition("_")
    if not NAME_PATTERN.fullmatch(pipeline) or front not in _OUTPUTS or model.endswith("_"):
        raise invalid(f"'{model[:80]}' is private, or no model's name; call a pipeline, or its _jobs or _stream")
    return pipeline, front


async def infer(replicas: Replicas, model: str, inference: Inference) -> Tensors:
    pipeline, front = split_public_model(model)
    if front == "stream":
        raise invalid(f"'{model}' is decoupled, so it answers only on generate_stream, or over gRPC")
    for output in inference.outputs or ():
        if output not in _OUTPUTS[front]:
            raise invalid(f"unexpected inference output '{output[:40]}' for model '{model}'")
    if front == "jobs":
        return await replicas.ask_jobs(pipeline, inference.tensors)
    return await _generate(replicas, _make_job(pipeline, inference))


async def stream(replicas: Replicas, model: str, inference: Inference) -> AsyncGenerator[dict[str, bytes], None]:
    """The outputs of each of the model's responses."""
    pipeline, front = split_public_model(model)
    if front != "stream":
        yield first_row(await infer(replicas, model, inference))
        return
    job, news = _make_job(pipeline, inference), asyncio.Queue[dict[str, Any] | None]()
    job.on_progress, job.progress_seconds = news.put_nowait, _PROGRESS_SECONDS
    call = asyncio.ensure_future(_generate(replicas, job))
    call.add_done_callback(lambda _: news.put_nowait(None))
    last, sent_at = None, 0.0
    try:
        while progress := await news.get():
            state = {**progress, "seconds_left": None}
            if state != last or time.monotonic() > sent_at + _HEARTBEAT_SECONDS:
                last, sent_at = state, time.monotonic()
                yield {"progress": json.dumps(progress).encode()}
        yield {**first_row(await call), "progress": json.dumps({"job_id": job.job_id, "state": "done"}).encode()}
    finally:
        call.cancel()


def first_row(tensors: Tensors) -> dict[str, bytes]:
    return {name: tensor[0, 0] for name, tensor in tensors.items()}


async def _generate(replicas: Replicas, job: Job) -> Tensors:
    def require_served(served: Collection[str]) -> None:
        if job.pipeline not in served:
            raise PipelineNotFoundError(f"Request for unknown model: '{job.pipeline}' is not found")

    require_served(await replicas.wait_for_pipelines(require_served))
    return await replicas.generate(job)


def _make_job(pipeline: str, inference: Inference) -> Job:
    """It gets a `job_id`, for a hang-up to cancel it by; and seeds, so that a second run draws the same pictures."""
    tensors = dict(inference.tensors)
    for name in tensors.keys() - FIELDS.keys():
        raise invalid(f"unexpected inference input: {unknown_input_error(name)}")
    if "prompt" not in tensors:
        raise invalid("prompt is required; it may be empty")
    # A wrong shape is Triton's to refuse.
    shape = len(np.atleast_1d(tensors["prompt"])), 1
    _fill(tensors, "job_id", np.full(shape, secrets.token_hex(16).encode(), object), not_given=b"")
    seeds = [[secrets.randbelow(2**53)] for _ in range(shape[0])]
    _fill(tensors, "seed", np.array(seeds, np.int64).reshape(shape), not_given=-1)
    is_text = inference.wants("image") and not inference.is_binary("image")
    if is_text and b"binary" in tensors.get("output_encoding", np.array([])).flatten().tolist():
        raise invalid("output_encoding is binary, which JSON can't carry; leave it out, or ask for binary data")
    group = inference.parameters.get(GROUP_PARAMETER)
    return Job(pipeline, tensors, group if isinstance(group, str) and group.isascii() else None)


def _fill(tensors: Tensors, name: str, chosen: np.ndarray, not_given: Any) -> None:
    given = tensors.get(name)
    if given is None:
        tensors[name] = chosen
    # One of another type or shape is Triton's to refuse.
    elif (given.dtype, given.shape) == (chosen.dtype, chosen.shape):
        tensors[name] = np.where(given == not_given, chosen, given)
