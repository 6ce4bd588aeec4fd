"""What the stages and the front models share: answering without blocking, and their view of the queue."""

import asyncio
import gc
import json
import threading
from collections.abc import Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any

import triton_python_backend_utils as pb_utils

from ...pipeline.batches import Tensors
from ...pipeline.spec.manifest import Manifest, split_model_name
from ..run_folder import find_run_folder
from ..scheduling.device_queue import DeviceQueue
from ..scheduling.ledger import Ledger
from .loading import reporting_failure
from .responses import error_response, log_error, read_inputs, send_last, to_tensors


class AsyncModel:
    """A Python-backend model whose `execute` returns at once. Each request is answered later, on its own."""

    def load(self) -> None:
        """Loads and warms what the model needs. Triton reports ready only after this."""

    async def close(self) -> None:
        """Lets go of what `load` or the requests opened."""

    async def handle(self, inputs: Tensors) -> Tensors:
        raise NotImplementedError

    async def answer(self, inputs: Tensors, sender: Any) -> Tensors:
        """For a model that needs the sender. Returns the last response."""
        return await self.handle(inputs)

    def initialize(self, args: dict[str, str]) -> None:
        with reporting_failure(args["model_name"]):
            self._set_up(args)

    def _set_up(self, args: dict[str, str]) -> None:
        self.name = args["model_name"]
        pipeline, _, self.generation = split_model_name(self.name)
        self.folder = Path(args["model_repository"])
        self.manifest = Manifest.read(self.folder.parent, pipeline)
        self.on_gpu = "on_gpu" in json.loads(args["model_config"]).get("parameters", {})
        self.ledger = Ledger(find_run_folder())
        self.queue = DeviceQueue(self.ledger, "gpu" if self.on_gpu else "cpu", pipeline, self.generation)
        self._loop = asyncio.new_event_loop()
        # The event loop holds its tasks only weakly.
        self._tasks: set[asyncio.Task[None]] = set()
        gc.disable()
        self.load()
        # Otherwise each full collection would go through all of torch's objects, in the middle of some request.
        gc.freeze()
        gc.enable()
        self._thread = threading.Thread(target=self._loop.run_forever, name="model", daemon=True)
        self._thread.start()

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            self.start(self._respond(read_inputs(request), request.get_response_sender()))

    def finalize(self) -> None:
        """A thread that calls into Triton while Python shuts down would crash the process."""
        if not hasattr(self, "_thread"):  # It failed to load.
            return
        with suppress(TimeoutError):
            asyncio.run_coroutine_threadsafe(self._wind_up(), self._loop).result(5)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(5)

    def start(self, work: Coroutine[Any, Any, None]) -> None:
        self._loop.call_soon_threadsafe(self._start_here, work)

    async def _wind_up(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self.close()

    def _start_here(self, work: Coroutine[Any, Any, None]) -> None:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget)

    def _forget(self, task: "asyncio.Task[None]") -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log_error(error)

    async def _respond(self, inputs: Tensors, sender: Any) -> None:
        try:
            response = pb_utils.InferenceResponse(output_tensors=to_tensors(await self.answer(inputs, sender)))
        except Exception as error:
            response = error_response(self.name, error)
        send_last(sender, response)
