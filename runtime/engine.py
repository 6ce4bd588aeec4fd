"""Runs one ONNX graph on the CPU."""

import os
from pathlib import Path

import numpy as np
import onnxruntime
import psutil

from .cores import usable_cores


class OnnxEngine:
    def __init__(self, graph: str, path: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        # Left to itself, ONNX Runtime ignores a container's limit, and pins its threads to cores.
        options.intra_op_num_threads = min(usable_cores(), psutil.cpu_count(logical=False) or os.cpu_count() or 1)
        # Each graph has its own process and threads. Threads that spin while they wait starve the other graphs.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # Sizes vary from call to call, so a memory plan is seldom used twice.
        options.enable_mem_pattern = False
        self._session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        self._run_options = onnxruntime.RunOptions()
        if graph.startswith("vae_"):
            # Each half runs once a picture and needs gigabytes, which would otherwise lie idle between pictures.
            self._run_options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")

    def run(self, inputs: dict[str, np.ndarray]) -> np.ndarray:
        return self._session.run(None, inputs, self._run_options)[0]
