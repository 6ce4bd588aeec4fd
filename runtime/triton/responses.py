"""Converts between Triton's requests and responses and our arrays and errors."""

import shutil
import traceback
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from ...client.errors import InvalidRequestError, SdtritonError, ServerError, UnavailableError
from ...client.reason_codes import format_error
from ...pipeline.spec.graph_inputs import Arrays
from .host_memory import to_host

# A model's region of shared memory starts with this much, and grows in such steps.
_REGION_STEP_BYTES = 2**20


class SharedMemoryRoom:
    """Tells whether /dev/shm can take a response. If sending one fails, no error can follow, and its caller hangs."""

    def __init__(self) -> None:
        # The region never shrinks, so what has fitted once fits again.
        self._fitted = _REGION_STEP_BYTES // 2

    def require_room(self, size: int) -> None:
        if size > self._fitted and size + 2 * _REGION_STEP_BYTES > shutil.disk_usage("/dev/shm").free:
            raise ServerError(
                f"the answer has {size >> 20} MB, which is more than is free in the server's /dev/shm; "
                "ask for a jpeg, or give the server more (Docker's --shm-size)"
            )
        self._fitted = max(self._fitted, size)


def read_inputs(request: Any) -> Arrays:
    return {tensor.name(): to_host(tensor) for tensor in request.inputs()}


def to_tensors(arrays: Arrays) -> list[Any]:
    return [pb_utils.Tensor(name, np.ascontiguousarray(array)) for name, array in arrays.items()]


def column(strings: list[bytes]) -> np.ndarray:
    """Returns a BYTES array with one row for each string."""
    return np.array(strings, dtype=object).reshape(-1, 1)


def error_response(model: str, error: Exception) -> Any:
    """The response that fails one request. An unexpected error goes to the log instead, since it may hold paths."""
    if not isinstance(error, SdtritonError):
        log_error(error)
        error = ServerError(f"{model} failed with {type(error).__name__}; the server's log has the details")
    status = pb_utils.TritonError.INTERNAL
    if isinstance(error, InvalidRequestError):
        status = pb_utils.TritonError.INVALID_ARG
    elif isinstance(error, UnavailableError):
        status = pb_utils.TritonError.UNAVAILABLE
    return pb_utils.InferenceResponse(error=pb_utils.TritonError(format_error(error), status))


def send_last(sender: Any, response: Any) -> None:
    sender.send(response, flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)


def log_error(error: BaseException) -> None:
    log_problem("".join(traceback.format_exception(error)))


def log_problem(text: str) -> None:
    pb_utils.Logger.log_error(text.encode(errors="replace").decode())
