"""Runs a graph in the embedded server, which has no backend but Python's."""

import json
from pathlib import Path
from typing import Any

import triton_python_backend_utils as pb_utils

from ..batches import run_together
from ..engines import open_engine
from ..numpy_check import require_numpy_1
from .responses import error_response, read_inputs, to_tensors


class Graph:
    def initialize(self, args: dict[str, str]) -> None:
        require_numpy_1()
        self._name = args["model_name"]
        self._engine = open_engine(
            json.loads(args["model_config"])["parameters"]["engine"]["string_value"],
            self._name.partition("_")[2],
            Path(args["model_repository"]),
            int(args["model_instance_device_id"]),
        )

    def execute(self, requests: list[Any]) -> list[Any]:
        """Blocks, so that the dynamic batcher gathers the next batch meanwhile. A batch's requests share a shape."""
        try:
            outputs = run_together(self._engine.run, [read_inputs(request) for request in requests])
        except Exception as error:
            return [error_response(self._name, error) for _ in requests]
        return [pb_utils.InferenceResponse(output_tensors=to_tensors({"output": output})) for output in outputs]
