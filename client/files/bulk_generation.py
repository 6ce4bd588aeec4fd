"""Generates and saves the images of `ops query`, with several requests in flight."""

import asyncio
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from ..async_client import AsyncClient
from ..errors import InvalidRequestError, ServerError, UnavailableError, without_row
from ..fields import Values
from .image_saver import ImageSaver
from .prompts import PromptEntry


class ImageJson(TypedDict, total=False):
    """An item of the list that `ops query --json` prints. Users' programs read these keys, so none may change."""

    # Only for an image that was saved.
    file: str
    # Only for one that failed: its line in the prompt file, if there is one, and the reason.
    line: int | None
    error: str
    # Missing if the server generated nothing.
    info: dict[str, Any]


@dataclass(frozen=True)
class ImageRequest:
    """One image to generate."""

    # Counted from 1, across all prompts.
    number: int
    # Its line in the prompt file, if there is one.
    line: int | None
    values: Values


def expand_requests(entries: list[PromptEntry], shared_inputs: Values, count: int) -> Iterator[ImageRequest]:
    """Yields `count` requests for each entry, with rising seeds. An entry's own inputs override the shared ones."""
    for entry_index, entry in enumerate(entries):
        # Jobs that run at once can't have the same id, so an id that several would share gets their numbers.
        is_job_id_shared = count > 1 or ("job_id" not in entry.values and len(entries) > 1)
        for copy in range(count):
            number = entry_index * count + copy + 1
            values = shared_inputs | entry.values
            if values.get("seed", -1) >= 0:
                values["seed"] += copy
            if "job_id" in values and is_job_id_shared:
                values["job_id"] = f"{values['job_id']}-{number}"
            yield ImageRequest(number, entry.line, values)


@dataclass(frozen=True)
class BulkGenerator:
    """Sends requests and saves their images.

    A failed request from a prompt file is recorded, and the others go on. With no prompt file, all requests have the
    same prompt and settings, so the first failure is raised.
    """

    client: AsyncClient
    saver: ImageSaver
    prompt_file: Path | None
    # Called as each image is saved or fails.
    on_outcome: Callable[[ImageJson], None]
    on_warning: Callable[[str], None]
    # Called with a job's progress while it runs.
    on_progress: Callable[[dict[str, Any]], None] | None

    async def run(self, requests: Iterator[ImageRequest], concurrency: int) -> list[ImageJson]:
        """Returns each request's outcome, in the requests' order, and closes the client."""
        outcomes: dict[int, ImageJson] = {}

        async def take_requests() -> None:
            # The tasks share the iterator, so each request goes to one of them.
            for request in requests:
                outcomes[request.number] = await self._generate_and_save(request)
                self.on_outcome(outcomes[request.number])

        async with self.client:
            tasks = [asyncio.create_task(take_requests()) for _ in range(concurrency)]
            try:
                await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()
                # Each cancelled task asks the server to cancel its job, which must happen before the client closes.
                await asyncio.gather(*tasks, return_exceptions=True)
        return [outcomes[number] for number in sorted(outcomes)]

    async def _generate_and_save(self, request: ImageRequest) -> ImageJson:
        location = ""
        if request.line:
            location = f"{self.prompt_file}, line {request.line}: "
        try:
            result = await self.client.generate(**request.values, on_progress=self.on_progress)
        except (InvalidRequestError, ServerError, UnavailableError) as error:
            # Each image is row 0 of its own request, so the row's number says nothing.
            message = location + without_row(error)
            if not self.prompt_file:
                raise type(error)(message) from error
            return {"line": request.line, "error": message}
        if result.info["flagged"]:
            message = (
                f"{location}the safety checker flagged the picture with seed {result.info['seed']}, "
                "so it is not saved; try another prompt or seed"
            )
            return {"line": request.line, "error": message, "info": result.info}
        path = self.saver.save(request.number, result)
        for warning in result.info["warnings"]:
            self.on_warning(location + warning)
        return {"file": str(path), "info": result.info}
