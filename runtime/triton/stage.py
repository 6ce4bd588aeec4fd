"""What the three stages share: answering without blocking, and calling the graphs."""

import asyncio
import json
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import triton_python_backend_utils as pb_utils

from ...client.errors import InvalidRequestError, ServerError
from ..batches import Tensors, require_finite
from ..job import Job
from ..manifest import Manifest, model_name
from .host_memory import to_host
from .responses import error_response, read_inputs, to_tensors

T = TypeVar("T")

# Calls in flight to one graph. While it is busy with one, its dynamic batcher merges the others.
_OVERLAPPING_CALLS = 8


class Workers:
    """Threads for one kind of blocking work, so that a slow kind can't hold up a quick one."""

    def __init__(self, count: int) -> None:
        self._pool = ThreadPoolExecutor(count)

    async def run(self, work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self._pool.submit(work, *arguments))


class GraphClient:
    """Calls a graph's model through BLS, whichever backend runs it."""

    def __init__(self, pipeline: str, graph: str) -> None:
        self._graph = graph
        self._model = model_name(pipeline, graph)
        self._callers = Workers(_OVERLAPPING_CALLS)

    def call(self, inputs: Tensors) -> np.ndarray:
        request = pb_utils.InferenceRequest(
            model_name=self._model,
            inputs=to_tensors(inputs),
            requested_output_names=["output"],
            preferred_memory=pb_utils.PreferredMemory(pb_utils.TRITONSERVER_MEMORY_CPU, 0),
        )
        response = request.exec()
        if response.has_error():
            raise ServerError(response.error().message())
        # A copy, so that the shared memory is freed with the response.
        return to_host(pb_utils.get_output_tensor_by_name(response, "output")).copy()

    async def call_for_picture(self, inputs: Tensors) -> np.ndarray:
        return await self._callers.run(lambda: require_finite(self._graph, self.call(inputs)))


class Stage:
    """A Python-backend model whose `execute` returns at once. Each request is answered later, on its own."""

    def load(self) -> None:
        """Loads and warms what the stage needs. Triton reports ready only after this."""
        raise NotImplementedError

    async def handle(self, inputs: Tensors) -> Tensors:
        raise NotImplementedError

    def initialize(self, args: dict[str, str]) -> None:
        self._name = args["model_name"]
        self.folder = Path(args["model_repository"])
        self.manifest = Manifest.read(self.folder.parent, self._name.partition("_")[0])
        self.parameters = json.loads(args["model_config"]).get("parameters", {})
        self.load()
        self._loop = asyncio.new_event_loop()
        # The event loop holds its tasks only weakly.
        self._tasks: set[asyncio.Task[None]] = set()
        threading.Thread(target=self._loop.run_forever, name="stage", daemon=True).start()

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            self._loop.call_soon_threadsafe(self._start, read_inputs(request), request.get_response_sender())

    def graph(self, name: str) -> GraphClient:
        return GraphClient(self.manifest.name, name)

    def _start(self, inputs: Tensors, sender: Any) -> None:
        task = self._loop.create_task(self._answer(inputs, sender))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _answer(self, inputs: Tensors, sender: Any) -> None:
        try:
            response = pb_utils.InferenceResponse(output_tensors=to_tensors(await self.handle(inputs)))
        except Exception as error:
            response = error_response(self._name, error)
        sender.send(response, flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)


@contextmanager
def naming_row(row: int) -> Iterator[None]:
    try:
        yield
    except InvalidRequestError as error:
        raise InvalidRequestError(f"row {row}: {error}") from error


def column(strings: list[bytes]) -> np.ndarray:
    return np.array(strings, dtype=object).reshape(-1, 1)


def unpack_jobs(inputs: Tensors) -> list[Job]:
    return [Job.unpack(packed) for packed in inputs["job"][:, 0]]


def pack_jobs(jobs: list[Job]) -> Tensors:
    return {"job": column([job.pack() for job in jobs])}
