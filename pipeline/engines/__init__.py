"""The ways to run one graph in Python: for the embedded server, and for export's checks."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from ...hardware.cgroups import usable_cores
from ..batches import OUTPUT, Tensors
from ..models.architecture import UNETS
from ..spec.manifest import FUSED_GRAPH_FILE, GRAPH_FILE, PLAN_FILE

# Or ONNX Runtime sends reports of its use to Microsoft.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Any other engine is named by its execution provider in ONNX Runtime.
TENSORRT = "tensorrt"
OPENVINO = "openvino"
CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"


class Engine(Protocol):
    def run(self, inputs: Tensors, outputs: Sequence[str] = OUTPUT) -> Tensors: ...


def cpu_cores() -> int:
    import psutil

    return min(usable_cores(), psutil.cpu_count(logical=False) or os.cpu_count() or 1)


def cpu_lanes() -> int:
    """How many calls to the UNet may overlap on a CPU. Past four, the stages' own Python can't feed them."""
    return min(4, cpu_cores())


def open_engine(
    engine: str, graph: str, model_folder: Path, device: int = 0, lanes: int = 1, precision: str = "fp32"
) -> Engine:
    """`lanes` is how many threads may call it at once. Only OpenVINO is told a precision that its file lacks."""
    if engine == TENSORRT:
        from .cuda_device import CudaDevice
        from .tensorrt_engine import TensorRtEngine
        from .tensorrt_library import import_tensorrt

        # Only the UNet is called again and again at one shape, which is what a CUDA graph needs.
        return TensorRtEngine(import_tensorrt(), CudaDevice(device), model_folder / PLAN_FILE, graph in UNETS)
    if engine == OPENVINO:
        from .openvino_engine import OpenVinoEngine

        return OpenVinoEngine(model_folder / GRAPH_FILE, precision)

    from .onnx_runtime import OnnxEngine

    fused = model_folder / FUSED_GRAPH_FILE
    return OnnxEngine(graph, fused if fused.exists() else model_folder / GRAPH_FILE, engine, device, lanes)
