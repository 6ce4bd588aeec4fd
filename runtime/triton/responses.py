import traceback
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from ...client.errors import InvalidRequestError, SdtritonError, UnavailableError
from ...pipeline.spec.graph_inputs import Arrays
from .host_memory import to_host

# By name, since Triton fills its module only after a model's imports.
_CODES = {InvalidRequestError: "INVALID_ARG", UnavailableError: "UNAVAILABLE"}


def read_inputs(request: Any) -> Arrays:
    return {tensor.name(): to_host(tensor) for tensor in request.inputs()}


def to_tensors(arrays: Arrays) -> list[Any]:
    return [pb_utils.Tensor(name, np.ascontiguousarray(array)) for name, array in arrays.items()]


def column(strings: list[bytes]) -> np.ndarray:
    return np.array(strings, dtype=object).reshape(-1, 1)


def error_response(model: str, error: Exception) -> Any:
    """An error for one request. One that was not meant for users goes to the log, since it may hold paths."""
    message = str(error)
    if not isinstance(error, SdtritonError):
        log_error(error)
        message = f"{model} failed with {type(error).__name__}; the server's log has the details"
    code = next((code for kind, code in _CODES.items() if isinstance(error, kind)), "INTERNAL")
    return pb_utils.InferenceResponse(error=pb_utils.TritonError(message, getattr(pb_utils.TritonError, code)))


def send_last(sender: Any, response: Any) -> None:
    sender.send(response, flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)


def log_error(error: BaseException) -> None:
    pb_utils.Logger.log_error("".join(traceback.format_exception(error)))
