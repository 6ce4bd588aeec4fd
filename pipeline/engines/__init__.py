"""Engines run a graph: TensorRT, ONNX Runtime, OpenVINO or PyTorch. `opening.py` picks one for each graph.

The plain client imports the names in this file, so nothing heavy is imported here.
"""

import os
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol

from ...client.errors import Reason, ServerError, UnavailableError

if TYPE_CHECKING:
    from torch import Tensor

# Or ONNX Runtime sends reports of its use to Microsoft.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

TENSORRT, ONNXRUNTIME, OPENVINO, TORCH = "tensorrt", "onnxruntime", "openvino", "torch"
ENGINE_TITLES = {TENSORRT: "TensorRT", ONNXRUNTIME: "ONNX Runtime", OPENVINO: "OpenVINO", TORCH: "PyTorch"}

Tensors = dict[str, "Tensor"]
# Every graph has this one. A denoiser has its deep features too, which are given only when they are asked for.
OUTPUT = ("output",)
OUTPUT_AND_FEATURES = ("output", "features")

# As PyTorch, ONNX Runtime, CUDA and its libraries, TensorRT, and Triton's shared memory put it.
_OUT_OF_MEMORY = re.compile(
    r"out ?of ?memory|bad_alloc|(failed to|can't) allocate|_ALLOC_FAILED|increase the shared mem", re.IGNORECASE
)


class Engine(Protocol):
    """Runs one graph on one device. On a GPU it only queues the work."""

    def run(self, inputs: Tensors, outputs: Sequence[str] = OUTPUT) -> Tensors:
        """Runs the graph. The inputs and outputs are on the engine's device, and the outputs are the caller's."""


class Binder(Protocol):
    """The part of a GPU's engine that differs by library. `StagedEngine` makes an engine of it."""

    def bind(self, inputs: Tensors, outputs: Tensors) -> Callable[[], None]:
        """Returns a function that queues the graph to read and write these very tensors, all its outputs included."""


class OutOfMemoryError(ServerError):
    """A graph ran out of memory, in whichever library."""

    def __init__(self, graph: str) -> None:
        super().__init__(f"the {graph} ran out of memory; ask for a smaller picture, or free some memory")


class DeviceFaultError(UnavailableError):
    """The device can't be used again until its process is restarted."""

    def __init__(self) -> None:
        super().__init__(
            "the GPU had a fault, and the server is restarting; send the request again", Reason.INTERRUPTED
        )


def is_out_of_memory(error: Exception) -> bool:
    """Whether a library's error means that. Most of them say so only in its text."""
    return isinstance(error, MemoryError | OutOfMemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))
