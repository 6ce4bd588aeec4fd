import traceback
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from ...client.errors import InvalidRequestError, SdtritonError, UnavailableError
from ..batches import Tensors
from .host_memory import to_host


def read_inputs(request: Any) -> Tensors:
    return {tensor.name(): to_host(tensor) for tensor in request.inputs()}


def to_tensors(arrays: Tensors) -> list[Any]:
    return [pb_utils.Tensor(name, np.ascontiguousarray(array)) for name, array in arrays.items()]


def error_response(model: str, error: Exception) -> Any:
    """An error for one request. One that was not meant for users goes to the log, since it may hold paths."""
    message, code = str(error), pb_utils.TritonError.INTERNAL
    if isinstance(error, InvalidRequestError):
        code = pb_utils.TritonError.INVALID_ARG
    elif isinstance(error, UnavailableError):
        code = pb_utils.TritonError.UNAVAILABLE
    elif not isinstance(error, SdtritonError):
        pb_utils.Logger.log_error("".join(traceback.format_exception(error)))
        message = f"{model} failed with {type(error).__name__}; the server's log has the details"
    return pb_utils.InferenceResponse(error=pb_utils.TritonError(message, code))
