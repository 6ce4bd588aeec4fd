"""Predicts the host memory and disk that exporting and serving a pipeline take, in bytes."""

from dataclasses import replace

from ...pipeline.engines import TENSORRT, TORCH
from ...pipeline.spec.cpu_memory import SERVER_BYTES, cpu_serving_bytes
from .serving_setup import VALUE_BYTES, ServingSetup
from .sizes import ModelSizes

# The memory of PyTorch, the exporter and a traced graph, without weights.
_EXPORT_BYTES = 2_000_000_000
# CUDA's libraries, once they have been used.
_CUDA_BYTES = 1_500_000_000
# How many times over a graph's weights are held, as it is traced and checked, and as TensorRT builds it.
_COPIES_IN_EXPORT, _COPIES_IN_BUILD = 2.0, 2.0
# And as they are stored for PyTorch, where only a file at a time is copied.
_COPIES_TO_STORE = 1.5
# A TensorRT plan holds its kernels as well as the weights.
_PLAN_FILE_FACTOR = 1.1


def export_host_bytes(sizes: ModelSizes, setup: ServingSetup, on_gpu: bool) -> int:
    """Predicts the export's peak memory. The graphs are made one at a time.

    Trying OpenVINO takes more, but it is tried only where more is free.
    """
    needs = []
    for graph, engine in setup.engines.items():
        weights = _graph_bytes(sizes, setup, graph, on_gpu)
        needs.append(_EXPORT_BYTES + (_COPIES_TO_STORE if engine == TORCH else _COPIES_IN_EXPORT) * weights)
        if engine == TENSORRT:
            needs.append(_EXPORT_BYTES + _CUDA_BYTES + _COPIES_IN_BUILD * weights)
    return int(max(needs))


def serving_host_bytes(sizes: ModelSizes, setup: ServingSetup, on_gpu: bool) -> int:
    if not on_gpu:
        return cpu_serving_bytes(sizes.architecture, setup.limits, cpu_weight_bytes(sizes, setup))
    # Weights pass through on their way to the GPU, a graph at a time, except for those that stay.
    weights = {graph: _graph_bytes(sizes, setup, graph, on_gpu) for graph in setup.engines}
    staying = sum(weights.pop(graph) for graph in setup.offloaded)
    needed = SERVER_BYTES + _CUDA_BYTES + staying + max(weights.values())
    if loras := sizes.architecture.loras:
        needed += loras.host_cache_bytes(setup.limits.max_batch)
    return needed


def cpu_weight_bytes(sizes: ModelSizes, setup: ServingSetup) -> int:
    """Returns the size of the weights. PyTorch's graphs share components, while each compiled graph has a copy."""
    compiled, components = 0, {}
    for graph, engine in setup.engines.items():
        if engine != TORCH:
            compiled += _graph_bytes(sizes, setup, graph, on_gpu=False)
            continue
        for name in sizes.architecture.components_of(graph):
            components[name] = sizes.held_bytes(name, setup.precisions[graph], graph in setup.quantized)
    return compiled + sum(components.values())


def disk_bytes(sizes: ModelSizes, setup: ServingSetup, on_gpu: bool) -> int:
    """Predicts the size of the pipeline's files in its repository."""
    if not on_gpu:
        return cpu_weight_bytes(sizes, replace(setup, quantized=()))
    total, stored = 0.0, dict.fromkeys(sizes.components, 0)
    for graph, engine in setup.engines.items():
        copies = {TORCH: 0, TENSORRT: 1 + _PLAN_FILE_FACTOR}.get(engine, 1)
        total += copies * _graph_bytes(sizes, setup, graph, on_gpu)
        for component in sizes.architecture.components_of(graph):
            stored[component] = max(stored[component], sizes.stored_bytes(component, setup.precisions[graph]))
    return int(total + sum(stored.values()))


def _graph_bytes(sizes: ModelSizes, setup: ServingSetup, graph: str, on_gpu: bool) -> int:
    """Returns the size of a graph's weights. A CPU's ONNX files are fp32, whatever precision it computes in."""
    components, precision = sizes.architecture.components_of(graph), setup.precisions[graph]
    if setup.engines[graph] == TORCH:
        return sum(sizes.stored_bytes(component, precision) for component in components)
    return sizes.graphs[graph] * VALUE_BYTES[precision if on_gpu else "fp32"]
