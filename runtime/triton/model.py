"""The base classes of our Triton models. They let them handle many requests at once, with asyncio."""

import asyncio
import gc
import json
import threading
from collections.abc import Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import triton_python_backend_utils as pb_utils

from ...model_repository.manifest_file import read_manifest
from ...pipeline.spec.graph_inputs import Arrays
from ...pipeline.spec.manifest import DEVICES_PARAMETER, ON_GPU_PARAMETER, split_model_name
from ..monitoring.heartbeat import BEAT_SECONDS, Heartbeat
from ..state.device_queue import DeviceQueue
from ..state.run_folder import REPOSITORY_LINK, find_run_folder
from ..state.shared_state import SharedState
from .own_server import OwnServer
from .responses import error_response, log_error, read_inputs, send_last, to_tensors

_SHUTDOWN_SECONDS = 5


class ModelRequest(NamedTuple):
    """What a model keeps of one of Triton's requests once `execute` has returned."""

    inputs: Arrays
    # The request's parameters, as JSON.
    parameters: str
    # Triton's response sender. A model uses it only to send responses before the last.
    sender: Any


class EventLoopModel:
    """A Python-backend model whose `execute` returns at once. Each request is answered later, on its own.

    Triton calls `initialize`, `execute` and `finalize`. A subclass overrides `handle`, and perhaps `load`, `close` and
    `is_stuck`.
    """

    def load(self) -> None:
        """Loads and warms what the model needs. Triton reports the model ready only after this."""

    async def handle(self, request: ModelRequest) -> Arrays:
        """Returns the request's outputs. An error that it raises fails only this request."""
        raise NotImplementedError

    async def close(self) -> None:
        """Releases what `load` or the requests opened."""

    def is_stuck(self) -> bool:
        """Whether one of its threads has hung. Its heartbeat then stops, and the supervisor restarts Triton."""
        return False

    def initialize(self, args: dict[str, str]) -> None:
        parameters = json.loads(args["model_config"]).get("parameters", {})
        self._loop = asyncio.new_event_loop()
        self._set_up(Path(args["model_repository"]), {key: each["string_value"] for key, each in parameters.items()})
        gc.disable()
        self.load()
        # Otherwise each full collection would go through all of torch's objects, in the middle of some request.
        gc.freeze()
        gc.enable()
        self._thread = threading.Thread(target=self._loop.run_forever, name="model", daemon=True)
        self._thread.start()
        self.start_task(self._send_heartbeats())

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            kept = ModelRequest(read_inputs(request), request.parameters(), request.get_response_sender())
            self.start_task(self._respond(kept))

    def finalize(self) -> None:
        """Stops the event loop. A thread that called into Triton while Python shuts down would crash the process."""
        if not hasattr(self, "_thread"):  # It failed to load.
            return
        with suppress(TimeoutError):
            asyncio.run_coroutine_threadsafe(self.shut_down(), self._loop).result(_SHUTDOWN_SECONDS)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(_SHUTDOWN_SECONDS)

    def start_task(self, work: Coroutine[Any, Any, None]) -> None:
        """Runs a coroutine on the model's event loop. Any thread may call this."""
        self._loop.call_soon_threadsafe(self._create_task, work)

    async def shut_down(self) -> None:
        """Ends the model's tasks, and closes it."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self.close()
        await self.own_server.close()

    def _set_up(self, folder: Path, config_parameters: dict[str, str]) -> None:
        # The event loop holds its tasks only weakly.
        self._tasks: set[asyncio.Task[None]] = set()
        self.own_server = OwnServer()
        self.name, self.folder, self.config_parameters = folder.name, folder, config_parameters
        self.state = SharedState(find_run_folder())

    async def _respond(self, request: ModelRequest) -> None:
        try:
            response = pb_utils.InferenceResponse(output_tensors=to_tensors(await self.handle(request)))
        except Exception as error:
            response = error_response(self.name, error)
        send_last(request.sender, response)

    async def _send_heartbeats(self) -> None:
        heartbeat = Heartbeat(find_run_folder(), self.name)
        while True:
            if not self.is_stuck():
                heartbeat.beat()
            await asyncio.sleep(BEAT_SECONDS)

    def _create_task(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget_task)
        return task

    def _forget_task(self, task: "asyncio.Task[None]") -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log_error(error)


class AsyncModel(EventLoopModel):
    """One of a pipeline's models."""

    def _set_up(self, folder: Path, config_parameters: dict[str, str]) -> None:
        super()._set_up(folder, config_parameters)
        pipeline, _, self.reload_id = split_model_name(self.name)
        self.manifest = read_manifest(folder.parent, pipeline)
        self.is_supervised = DEVICES_PARAMETER in config_parameters
        # The user's repository. `ops serve` gives Triton models of its own making, in another folder.
        self.repository: Path = folder.parent
        if self.is_supervised:
            # Not resolved: file names are ASCII in Triton's Python, and ONNX Runtime can then open no other.
            self.repository = find_run_folder() / REPOSITORY_LINK
        self.devices = _read_devices(config_parameters)
        # One for each device, and so for each worker.
        self.queues = [DeviceQueue(self.state, device, pipeline, self.reload_id) for device in self.devices]


def _read_devices(config_parameters: dict[str, str]) -> list[str]:
    """The supervisor names a device for each worker. Under stock Triton, all of its GPUs count as one device."""
    if DEVICES_PARAMETER in config_parameters:
        return config_parameters[DEVICES_PARAMETER].split(",")
    if ON_GPU_PARAMETER in config_parameters:
        return ["gpu"]
    return ["cpu"]
