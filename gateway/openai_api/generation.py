"""Generates a request's images, for a caller who waits or for a stored job."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from ...client import InvalidRequestError, Result
from ...client.image_encoding import png_with_settings
from ...client.schemas import PipelineDescription
from ..errors import as_api_error
from ..log.record import current_request
from ..replicas.dispatcher import JobDispatcher
from .job_group import ImageCompleted, ImageEvent, JobGroup
from .postprocessing import Postprocessor
from .requests import ImageRequest


async def generate_images(
    dispatcher: JobDispatcher, request: ImageRequest, pipeline: str, description: PipelineDescription, arrival: float
) -> AsyncGenerator[ImageEvent, None]:
    """Runs the request's jobs, and yields their progress and their postprocessed images."""
    try:
        postprocessor = Postprocessor(request, description)
        jobs = JobGroup(dispatcher, current_request(), pipeline, postprocessor.pipeline_inputs(), arrival)
        async with aclosing(jobs.run(with_progress=request.is_streamed)) as events:
            async for event in events:
                if isinstance(event, ImageCompleted):
                    event.result.info["warnings"] += request.warnings
                    result = await postprocessor.process(event.result)
                    if request.embeds_settings and result.info["output_format"] == "png":
                        result = Result(
                            png_with_settings(result.data, result.settings | {"model": pipeline}), result.info
                        )
                    event = ImageCompleted(event.index, result)
                yield event
    except InvalidRequestError as error:
        raise request.translate_error(as_api_error(error), description) from error


async def collect_images(events: AsyncGenerator[ImageEvent, None]) -> list[Result]:
    """Returns the images in the order of their seeds."""
    async with aclosing(events):
        results = {event.index: event.result async for event in events if isinstance(event, ImageCompleted)}
    return [results[index] for index in sorted(results)]
