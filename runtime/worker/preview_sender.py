"""Takes a job's previews from the step loop, has them screened, and passes them on to the job's stream."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable

import numpy as np
from PIL import Image

from ...client.image_encoding import encode_image
from ...client.result import PREVIEWS_KEPT, Preview
from ...pipeline.previews import PreviewPixels
from ..state.preview_table import PreviewTable
from .active_job import ActiveGeneration


class PreviewSender:
    """Works on the event loop, so the step loop never waits for it. If it falls behind, it drops the oldest."""

    def __init__(
        self, generation: ActiveGeneration, table: PreviewTable, is_flagged: Callable[[np.ndarray], Awaitable[bool]]
    ) -> None:
        self._job, self._table, self._is_flagged = generation.job, table, is_flagged
        self._waiting: deque[PreviewPixels] = deque(maxlen=PREVIEWS_KEPT)
        self._arrived = asyncio.Event()
        loop = asyncio.get_running_loop()
        generation.on_preview = lambda preview: loop.call_soon_threadsafe(self._add, preview)

    async def run(self) -> None:
        """Sends previews until it is cancelled, or until one is flagged: later ones would show the same."""
        assert self._job.preview_channel
        while await self._arrived.wait():
            pixels, step, steps = self._waiting.popleft()
            if not self._waiting:
                self._arrived.clear()
            if await self._is_flagged(pixels.numpy()):
                return
            file = await asyncio.to_thread(
                encode_image, Image.fromarray(pixels.numpy()), self._job.params.output_format
            )
            self._table.put(self._job.preview_channel, Preview(file, step, steps))

    def _add(self, preview: PreviewPixels) -> None:
        self._waiting.append(preview)
        self._arrived.set()
