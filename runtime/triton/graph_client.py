"""Calls a graph's model through BLS, whichever backend runs it."""

import threading
import time
from collections.abc import Sequence

import numpy as np
import triton_python_backend_utils as pb_utils

from ...client.errors import ServerError
from ...pipeline.batches import OUTPUT, SECONDS_OF_CAUTION, OutOfMemoryError, Tensors, is_out_of_memory, require_finite
from ..monitoring.tally import Tally
from .host_memory import to_host
from .responses import to_tensors
from .workers import Workers


class GraphClient:
    def __init__(self, model: str, graph: str, tally: Tally, calls_in_flight: int) -> None:
        self._model, self._graph, self._tally = model, graph, tally
        self._callers = Workers(calls_in_flight)
        self._alone = threading.Lock()
        self._cautious_until = -1.0

    def call(self, inputs: Tensors, outputs: Sequence[str] = OUTPUT) -> Tensors:
        response = pb_utils.InferenceRequest(
            model_name=self._model,
            inputs=to_tensors(inputs),
            requested_output_names=list(outputs),
            preferred_memory=pb_utils.PreferredMemory(pb_utils.TRITONSERVER_MEMORY_CPU, 0),
        ).exec()
        if response.has_error():
            message = response.error().message()
            raise OutOfMemoryError(self._graph) if is_out_of_memory(message) else ServerError(message)
        # Copies, so that the shared memory is freed with the response.
        return {name: to_host(pb_utils.get_output_tensor_by_name(response, name)).copy() for name in outputs}

    def counted_call(self, inputs: Tensors, outputs: Sequence[str] = OUTPUT) -> Tensors:
        try:
            with self._tally.busy(self._graph):
                return self.call(inputs, outputs)
        except OutOfMemoryError:
            self._tally.add("out_of_memory", self._graph)
            raise

    async def call_for_picture(self, inputs: Tensors, place: int) -> np.ndarray:
        outputs = await self._callers.run(self._call_alone_if_need_be, inputs, place=place)
        return require_finite(self._graph, outputs["output"])

    def _call_alone_if_need_be(self, inputs: Tensors) -> Tensors:
        """Calls that don't overlap give the dynamic batcher nothing to merge."""
        if time.monotonic() > self._cautious_until:
            try:
                return self.counted_call(inputs)
            except OutOfMemoryError:
                self._cautious_until = time.monotonic() + SECONDS_OF_CAUTION
        with self._alone:
            try:
                return self.counted_call(inputs)
            except OutOfMemoryError:
                # It may have been merged with calls that were sent before the first failure.
                return self.counted_call(inputs)
