"""Runs a graph as a model of its own, for a Triton that is started by hand and has no backend but Python's."""

from pathlib import Path
from typing import Any

import triton_python_backend_utils as pb_utils

from ...model_repository.manifest_file import read_manifest
from ...pipeline.engines import OutOfMemoryError, is_out_of_memory
from ...pipeline.engines.device import open_device
from ...pipeline.engines.opening import open_on_cpu, open_on_gpu, run_arrays
from ...pipeline.spec.manifest import split_model_name
from ..numpy_check import require_numpy_1
from .responses import error_response, read_inputs, to_tensors


class Graph:
    """Only `configs/embedded.pbtxt` selects this. Under `ops serve`, the worker holds the graphs itself."""

    def initialize(self, args: dict[str, str]) -> None:
        require_numpy_1()
        self._name, folder = args["model_name"], Path(args["model_repository"])
        pipeline, self._graph, _ = split_model_name(self._name)
        manifest = read_manifest(folder.parent, pipeline)
        record = manifest.graphs[self._graph]
        if args["model_instance_kind"] == "GPU":
            self._device = open_device(f"cuda:{args['model_instance_device_id']}")
            self._engine = open_on_gpu(record.engine, self._graph, folder, manifest, self._device)
        else:
            self._device = open_device("cpu")
            self._engine = open_on_cpu(record.engine, self._graph, folder, record.precision)

    def execute(self, requests: list[Any]) -> list[Any]:
        self._device.activate()
        return [self._respond(request) for request in requests]

    def _respond(self, request: Any) -> Any:
        try:
            wanted = list(request.requested_output_names())
            outputs = run_arrays(self._engine, read_inputs(request), wanted, self._device)
        except Exception as error:
            if is_out_of_memory(error):
                return error_response(self._name, OutOfMemoryError(self._graph))
            return error_response(self._name, error)
        return pb_utils.InferenceResponse(output_tensors=to_tensors(outputs))
