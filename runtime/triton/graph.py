"""Runs a graph in the embedded server, which has no backend but Python's."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import triton_python_backend_utils as pb_utils

from ...pipeline.batches import OutOfMemoryError, Tensors, is_out_of_memory, run_together
from ...pipeline.engines import CPU, cpu_lanes, open_engine
from ...pipeline.models.architecture import UNETS
from ...pipeline.spec.manifest import split_model_name
from ..numpy_check import require_numpy_1
from .loading import report_failure, reporting_failure
from .responses import error_response, read_inputs, send_last, to_tensors


class Graph:
    _lanes: ThreadPoolExecutor | None = None

    def initialize(self, args: dict[str, str]) -> None:
        with reporting_failure(args["model_name"]):
            self._set_up(args)

    def _set_up(self, args: dict[str, str]) -> None:
        require_numpy_1()
        self._name = args["model_name"]
        self._graph = split_model_name(self._name)[1]
        parameters = {key: each["string_value"] for key, each in json.loads(args["model_config"])["parameters"].items()}
        engine, device = parameters["engine"], int(args["model_instance_device_id"])
        lanes = cpu_lanes() if engine == CPU and self._graph in UNETS else 1
        self._engine = open_engine(
            engine, self._graph, Path(args["model_repository"]), device, lanes, parameters.get("precision", "fp32")
        )
        self._lanes = ThreadPoolExecutor(lanes) if lanes > 1 else None

    def execute(self, requests: list[Any]) -> list[Any] | None:
        """Blocks, so that the dynamic batcher gathers the next batch meanwhile, unless calls may overlap."""
        # Only the UNet has a choice of outputs, and no batcher merges its calls.
        wanted = list(requests[0].requested_output_names())
        if not self._lanes:
            return self._run([read_inputs(request) for request in requests], wanted)
        for request in requests:
            self._lanes.submit(self._answer, read_inputs(request), wanted, request.get_response_sender())
        return None

    def _answer(self, inputs: Tensors, wanted: list[str], sender: Any) -> None:
        send_last(sender, self._run([inputs], wanted)[0])

    def _run(self, calls: list[Tensors], wanted: list[str]) -> list[Any]:
        try:
            outputs = run_together(lambda inputs: self._engine.run(inputs, wanted), calls)
            return [pb_utils.InferenceResponse(output_tensors=to_tensors(output)) for output in outputs]
        except Exception as error:
            if report_failure(self._name, error):
                # These are Triton's warm-up calls, which must seem to succeed too.
                return [pb_utils.InferenceResponse(output_tensors=[]) for _ in calls]
            lacks_memory = isinstance(error, MemoryError) or is_out_of_memory(str(error))
            return [error_response(self._name, OutOfMemoryError(self._graph) if lacks_memory else error) for _ in calls]
