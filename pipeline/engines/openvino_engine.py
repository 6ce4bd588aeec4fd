"""Runs one graph in OpenVINO, on the CPU."""

import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...hardware.cpus import cpu_cores
from . import OUTPUT, Tensors
from .idle import IdleRelease


def import_openvino() -> Any:
    # Its model converter reports every import to Intel, and we have no use for it.
    sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]
    import openvino

    return openvino


def cpu_has_bf16() -> bool:
    return "BF16" in import_openvino().Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


class OpenVinoEngine:
    """Calls from several threads run one after another."""

    def __init__(self, path: Path, precision: str) -> None:
        options = {
            # Left to itself, it takes bf16 or fp16 wherever the CPU has them.
            "INFERENCE_PRECISION_HINT": "bf16" if precision == "bf16" else "f32",
            "INFERENCE_NUM_THREADS": cpu_cores(),
            "ENABLE_CPU_PINNING": False,
        }
        self._model = import_openvino().Core().compile_model(str(path.resolve()), "CPU", options)
        self._request = self._model.create_infer_request()
        self._busy = threading.Lock()
        self._idle = IdleRelease()

    def run(self, inputs: Tensors, outputs: Sequence[str] = OUTPUT) -> Tensors:
        arrays = {name: np.ascontiguousarray(tensor.numpy()) for name, tensor in inputs.items()}
        with self._idle.after(self._release), self._busy:
            results = self._request.infer(arrays, share_outputs=True)
            return {name: torch.from_numpy(results[name].copy()) for name in outputs}

    def _release(self) -> None:
        with self._busy:
            self._model.release_memory()
