"""Lets `ops build` run with no GPU: TensorRT-RTX builds the engines, and ONNX Runtime stands in to run them."""

import sys
from types import SimpleNamespace

import tensorrt_rtx_bindings as trt

from sdtriton.export.targets.cuda import engines
from sdtriton.export.tracing.checking_engine import CheckingEngine
from sdtriton.pipeline.engines.device import Device
from sdtriton.pipeline.spec.manifest import CPU_GRAPH_FILE, GRAPH_FILE

from .gpus import L4, pretend_gpus


def open_on_the_cpu(engine, graph, folder, *_):
    """Runs, on the CPU, the same ONNX file that TensorRT was given."""
    without_bf16 = folder / CPU_GRAPH_FILE
    opened = CheckingEngine(without_bf16 if without_bf16.exists() else folder / GRAPH_FILE)
    opened.binder = SimpleNamespace(scratch_sizes=[10**6, 2 * 10**6])
    return opened


def pretend_a_gpu_machine(monkeypatch):
    pretend_gpus(monkeypatch, L4)
    monkeypatch.setitem(sys.modules, "tensorrt", trt)
    monkeypatch.setattr(engines, "open_device", lambda name: Device())
    monkeypatch.setattr(engines, "open_on_gpu", open_on_the_cpu)
    # With all that the tests have imported, each collection would take a second.
    monkeypatch.setattr(engines, "release_memory", lambda: None)
