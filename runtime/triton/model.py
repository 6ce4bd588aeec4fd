"""What the stages and the front models share: answering without blocking, and their view of the queue."""

import asyncio
import gc
import json
import os
import re
import threading
from collections.abc import Coroutine
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import psutil
import triton_python_backend_utils as pb_utils

from ...client.transport import Address, Transport, local_url
from ...model_repository.manifest_file import read_manifest
from ...pipeline.spec.graph_inputs import Arrays
from ...pipeline.spec.manifest import DEVICES_PARAMETER, ON_GPU_PARAMETER, split_model_name
from ..monitoring.heartbeat import BEAT_SECONDS, Heartbeat
from ..state.database import SharedState
from ..state.device_queue import DeviceQueue
from ..state.run_folder import TRITON_URL_VARIABLE, find_run_folder
from .responses import error_response, log_error, read_inputs, send_last, to_tensors


class AsyncModel:
    """A Python-backend model whose `execute` returns at once. Each request is answered later, on its own."""

    def load(self) -> None:
        """Loads and warms what the model needs. Triton reports ready only after this."""

    async def close(self) -> None:
        """Lets go of what `load` or the requests opened."""

    def is_stuck(self) -> bool:
        """Whether one of its threads has hung. Its heartbeat then stops, and `ops serve` restarts it."""
        return False

    def read(self, request: Any) -> Arrays:
        return read_inputs(request)

    async def handle(self, inputs: Arrays) -> Arrays:
        raise NotImplementedError

    async def answer(self, inputs: Arrays, sender: Any) -> Arrays:
        """For a model that needs the sender. Returns the last response."""
        return await self.handle(inputs)

    def initialize(self, args: dict[str, str]) -> None:
        self.name = args["model_name"]
        pipeline, _, self.generation = split_model_name(self.name)
        self.folder = Path(args["model_repository"])
        self.manifest = read_manifest(self.folder.parent, pipeline)
        parameters = json.loads(args["model_config"]).get("parameters", {})
        self.parameters: dict[str, str] = {key: each["string_value"] for key, each in parameters.items()}
        # `ops serve` names a device for each worker. Under stock Triton, all of its GPUs count as one.
        stock_device = "gpu" if ON_GPU_PARAMETER in self.parameters else "cpu"
        self.devices = self.parameters.get(DEVICES_PARAMETER, stock_device).split(",")
        self.ledger = SharedState(find_run_folder())
        self.queues = [DeviceQueue(self.ledger, device, pipeline, self.generation) for device in self.devices]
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
        self.start(self._keep_beating())

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            self.start(self._respond(self.read(request), request.get_response_sender()))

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

    @cached_property
    def triton(self) -> Transport:
        """Triton's own port, for long calls. Each BLS call holds one of 32 threads, which responses need too."""
        return Transport(Address.parse(os.environ.get(TRITON_URL_VARIABLE) or _find_stock_triton()), timeout=None)

    async def _keep_beating(self) -> None:
        heartbeat = Heartbeat(find_run_folder(), self.name)
        while True:
            if not self.is_stuck():
                heartbeat.beat()
            await asyncio.sleep(BEAT_SECONDS)

    async def _wind_up(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self.close()
        if "triton" in vars(self):
            await self.triton.close()

    def _start_here(self, work: Coroutine[Any, Any, None]) -> None:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget)

    def _forget(self, task: "asyncio.Task[None]") -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log_error(error)

    async def _respond(self, inputs: Arrays, sender: Any) -> None:
        try:
            response = pb_utils.InferenceResponse(output_tensors=to_tensors(await self.answer(inputs, sender)))
        except Exception as error:
            response = error_response(self.name, error)
        send_last(sender, response)


def _find_stock_triton() -> str:
    command = " ".join(psutil.Process(os.getppid()).cmdline())
    flags = dict(re.findall(r"--http-(address|port)[= ](\S+)", command))
    return local_url("http", flags.get("address", "0.0.0.0"), int(flags.get("port", 8000)))
