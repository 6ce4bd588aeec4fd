"""A model that does nothing. Its `config.pbtxt` says why it is there."""

from typing import Any

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests: list[Any]) -> list[Any]:
        return [pb_utils.InferenceResponse(output_tensors=[]) for _ in requests]
