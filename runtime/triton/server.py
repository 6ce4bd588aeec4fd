"""A model that `ops serve` adds to Triton. It publishes the metrics, and loads and unloads the other models.

Triton's own API for loading can run any code that it is sent, so `ops serve` closes it.
"""

import hmac
import os
import threading
from typing import Any

import triton_python_backend_utils as pb_utils

from ...client.errors import InvalidRequestError, ServerError
from ...pipeline.spec.graph_inputs import Arrays
from ..monitoring.heartbeat import Heartbeat
from ..state.run_folder import CONTROL_KEY_VARIABLE, find_run_folder
from ..state.shared_state import SharedState
from .metrics import Metrics
from .responses import error_response, log_error, read_inputs, to_tensors

_PUBLISH_SECONDS = 0.25


def require_control_key(inputs: Arrays) -> None:
    """Raises unless the request is the supervisor's."""
    key = inputs["key"].flat[0] if "key" in inputs else b""
    if not hmac.compare_digest(key, os.environ[CONTROL_KEY_VARIABLE].encode()):
        raise InvalidRequestError("this model is private; use `ops deploy reload` or `ops deploy unload`")


class Server:
    """It loads and unloads only with a key that the supervisor gave to this Triton."""

    def initialize(self, args: dict[str, str]) -> None:
        self._metrics = Metrics(SharedState(find_run_folder()))
        self._heartbeat = Heartbeat(find_run_folder(), args["model_name"])
        self._stopping = threading.Event()
        self._publisher = threading.Thread(target=self._keep_publishing, daemon=True)
        self._publisher.start()

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._respond(read_inputs(request)) for request in requests]

    def finalize(self) -> None:
        self._stopping.set()
        self._publisher.join()
        self._metrics.close()

    def _respond(self, inputs: Arrays) -> Any:
        action, model = inputs["action"][0], inputs["model"][0]
        try:
            require_control_key(inputs)
            try:
                {b"load": pb_utils.load_model, b"unload": pb_utils.unload_model}[action](model.decode())
            except pb_utils.TritonModelException as error:
                raise ServerError(str(error).partition("message: ")[2] or str(error)) from error
        except Exception as error:
            return error_response("the server", error)
        return pb_utils.InferenceResponse(to_tensors({"model": inputs["model"]}))

    def _keep_publishing(self) -> None:
        while not self._stopping.wait(_PUBLISH_SECONDS):
            self._heartbeat.beat()
            try:
                self._metrics.publish()
            except Exception as error:
                log_error(error)
