"""Runs a GPU's ONNX file on the CPU a few times, to check it, in little more memory than the file's own size."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import onnxruntime
import torch

from ...hardware.cpus import cpu_cores
from ...pipeline.engines import OUTPUT, Tensors

_LOG_ERRORS_ONLY = 3
# These convert weights ahead of time: fp16 ones, and bf16 ones that a graph casts.
_CONVERTING_OPTIMIZERS = ["FuseFp16InitializerToFp32NodeTransformer", "ConstantFolding"]


class CheckingEngine:
    """An ONNX Runtime session on the CPU that saves memory at the cost of speed.

    The CPU computes in fp32. By default ONNX Runtime converts all the weights first, which takes 17 GB for SDXL's UNet.
    """

    def __init__(self, path: Path) -> None:
        self._path = path

    @cached_property
    def _session(self) -> onnxruntime.InferenceSession:
        """It is opened at the first call, by when the caller has let go of any engine before it."""
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = _LOG_ERRORS_ONLY, cpu_cores()
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        # In this order a weight is converted only just before it is used.
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        return onnxruntime.InferenceSession(
            self._path, options, ["CPUExecutionProvider"], disabled_optimizers=_CONVERTING_OPTIMIZERS
        )

    def run(self, inputs: Tensors, outputs: Sequence[str] = OUTPUT) -> Tensors:
        results = self._session.run(outputs, {name: tensor.contiguous().numpy() for name, tensor in inputs.items()})
        return dict(zip(outputs, map(torch.from_numpy, results), strict=True))
