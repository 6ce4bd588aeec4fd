"""Runs a `txt2img` or an `img2img` from its checked fields to its response's body."""

import asyncio
import time
from contextlib import aclosing
from typing import Any

from ...client import InvalidRequestError
from ..errors import as_api_error
from ..log.record import current_request
from ..openai_api.job_group import ImageCompleted, ImagePreview, JobGroup
from ..openai_api.requests import inputs_for_each_image
from ..pictures import reject_if_flagged
from ..replicas.dispatcher import JobDispatcher
from .callers import OpenRequest
from .fields import Img2Img, Request
from .images import in_image_thread
from .inpainting import Inpainting
from .options import Options
from .pictures import Picture, PictureMaker
from .responses import response_body
from .translation import error_as_sent, translate


async def generate(
    dispatcher: JobDispatcher, request: Request, options: Options, open_request: OpenRequest
) -> dict[str, Any]:
    """It keeps `open_request` up to date, for `progress`."""
    arrival, record = time.monotonic(), current_request()
    served = await dispatcher.check_request(record, options.pipeline)
    pipeline = options.pipeline(served)
    description = served[pipeline]
    translation = translate(request, options, description)
    values = {**translation.inputs, "job_id": record.id}
    inpainting = None
    if isinstance(request, Img2Img) and request.mask:
        inpainting = await in_image_thread(Inpainting, request, translation.sizes, description)
        values |= inpainting.inputs

    inputs = inputs_for_each_image(values, request.count)
    open_request.pipeline, open_request.job_ids = pipeline, [each["job_id"] for each in inputs]
    maker = PictureMaker(request, pipeline, description, translation, inpainting)
    try:
        pictures = await _collect(JobGroup(dispatcher, record, pipeline, inputs, arrival), maker, open_request)
    except InvalidRequestError as error:
        raise error_as_sent(as_api_error(error)) from error
    return response_body(maker, pictures, open_request.timestamp)


async def _collect(jobs: JobGroup, maker: PictureMaker, open_request: OpenRequest) -> list[Picture]:
    """Returns the pictures in the order of their seeds."""
    pictures = {}
    # A picture with no mask is quick to make, and must not wait behind other callers' photos.
    in_thread = in_image_thread if maker.inpainting else asyncio.to_thread
    async with aclosing(jobs.run(with_progress=False)) as events:
        async for event in events:
            if isinstance(event, ImagePreview):
                open_request.preview = event.preview.data
            elif isinstance(event, ImageCompleted):
                reject_if_flagged(event.result)
                open_request.completed_job_ids.add(open_request.job_ids[event.index])
                pictures[event.index] = await in_thread(maker.make, event.result)
    return [pictures[index] for index in sorted(pictures)]
