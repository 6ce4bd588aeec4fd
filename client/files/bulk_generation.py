"""Generates and saves the images of `ops query`, with several requests in flight."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypedDict

from ..async_client import AsyncClient
from ..errors import InvalidRequestError, ServerError, UnavailableError, without_row
from .image_requests import ImageRequest
from .image_saver import ImageSaver
from .restarts import RestartWaiter


class ImageJson(TypedDict, total=False):
    """An item of the list that `ops query --json` prints. Users' programs read these keys, so none may change."""

    # Only for an image that was saved.
    file: str
    # Only for one that failed: its line in the prompt file, if there is one, or its photo, and the reason.
    line: int | None
    photo: str
    error: str
    # Missing if the server generated nothing.
    info: dict[str, Any]


@dataclass
class BulkGenerator:
    """Sends requests and saves their images.

    A failed request from a prompt file or a folder of photos is recorded, and the others go on. Otherwise all requests
    have the same prompt and settings, so the first failure is raised.
    """

    client: AsyncClient
    saver: ImageSaver
    # Whether there are several images. Then it waits for a server that restarts.
    is_batch: bool
    # Called as each image is saved or fails.
    on_outcome: Callable[[ImageJson], None]
    on_warning: Callable[[str], None]
    # Called with a job's progress while it runs.
    on_progress: Callable[[dict[str, Any]], None] | None
    _outcomes: dict[int, ImageJson] = field(default_factory=dict)

    @property
    def outcomes(self) -> list[ImageJson]:
        """Those so far, in the requests' order."""
        return [self._outcomes[number] for number in sorted(self._outcomes)]

    async def run(self, requests: Iterator[ImageRequest], concurrency: int) -> None:
        """Returns once each request has an outcome, and closes the client."""
        restarts = RestartWaiter(self.client.load, self.on_warning)

        async def take_requests() -> None:
            # The tasks share the iterator, so each request goes to one of them.
            for request in requests:
                self._outcomes[request.number] = await self._generate_and_save(request, restarts)
                self.on_outcome(self._outcomes[request.number])

        async with self.client:
            if self.is_batch:
                # A wrong URL, key or name fails now, rather than being waited for.
                with suppress(UnavailableError):
                    await self.client.load()
            tasks = [asyncio.create_task(take_requests()) for _ in range(concurrency)]
            try:
                await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()
                # Each cancelled task asks the server to cancel its job, which must happen before the client closes.
                await asyncio.gather(*tasks, return_exceptions=True)

    async def _generate_and_save(self, request: ImageRequest, restarts: RestartWaiter) -> ImageJson:
        location, failure = request.location, ImageJson(line=request.line)
        if location and not request.line:
            failure["photo"] = str(request.values["init_image"])
        send = partial(self.client.generate, **request.values, on_progress=self.on_progress)
        try:
            result = await (restarts.generate(send) if self.is_batch else send())
        except (InvalidRequestError, ServerError, UnavailableError) as error:
            # Each image is row 0 of its own request, so the row's number says nothing.
            message = location + without_row(error)
            if not location:
                raise type(error)(message) from error
            return {**failure, "error": message}
        if result.info["flagged"]:
            message = (
                f"{location}the safety checker flagged the picture with seed {result.info['seed']}, "
                "so it is not saved; try another prompt or seed"
            )
            return {**failure, "error": message, "info": result.info}
        path = self.saver.save(request, result)
        for warning in result.info["warnings"]:
            self.on_warning(location + warning)
        return {"file": str(path), "info": result.info}
