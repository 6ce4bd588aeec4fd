"""Calls to Triton's other models, through its business logic scripting (BLS)."""

from collections.abc import Sequence

import triton_python_backend_utils as pb_utils

from ...client.errors import ServerError
from ...client.reason_codes import parse_error
from ...pipeline.spec.graph_inputs import Arrays
from .host_memory import to_host
from .responses import to_tensors


def call_model(model: str, inputs: Arrays, outputs: Sequence[str]) -> Arrays:
    """Runs another model, and waits for its outputs."""
    response = pb_utils.InferenceRequest(
        model_name=model,
        inputs=to_tensors(inputs),
        requested_output_names=list(outputs),
        preferred_memory=pb_utils.PreferredMemory(pb_utils.TRITONSERVER_MEMORY_CPU, 0),
    ).exec()
    if response.has_error():
        message = response.error().message()
        raise parse_error(message) or ServerError(message)
    # Copies, so that the shared memory is freed with the response.
    return {name: to_host(pb_utils.get_output_tensor_by_name(response, name)).copy() for name in outputs}
