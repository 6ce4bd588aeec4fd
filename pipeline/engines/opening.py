"""Opens the engine that a manifest names for each graph. Each library is imported only if it is used."""

from collections.abc import Callable, Sequence
from pathlib import Path

from ..spec.graph_inputs import Arrays, shape_of
from ..spec.manifest import CPU_GRAPH_FILE, FUSED_GRAPH_FILE, GRAPH_FILE, PLAN_FILE, Manifest, model_name
from ..spec.sharing import scratch_bytes
from . import OPENVINO, OUTPUT, TENSORRT, TORCH, Binder, Engine, Tensors
from .device import Device
from .staged_engine import StagedEngine
from .torch_engine import StoredModules, TorchEngine


def open_engines(
    manifest: Manifest,
    repository: Path,
    device: Device,
    concurrent_calls: int = 1,
    open_compiled: Callable[[str], Engine] | None = None,
    graphs: Sequence[str] | None = None,
) -> dict[str, Engine]:
    """Opens an engine for each of these graphs, or by default for all of the pipeline's.

    `concurrent_calls` is how many threads may call one at once. `open_compiled`, if given, opens the graphs that have
    ONNX files in place of the usual engines.
    """
    modules, engines = StoredModules(manifest, repository, device), {}
    if not (device.is_cpu or open_compiled):
        device.scratch(scratch_bytes(manifest))
    if graphs is None:
        graphs = list(manifest.graphs)
    for graph in graphs:
        record = manifest.graphs[graph]
        folder = repository / model_name(manifest.name, graph)
        if open_compiled and record.files:
            engine = open_compiled(graph)
        elif record.engine == TORCH:
            engine = on_device(TorchEngine(modules.load(graph)), graph, manifest, device)
        elif device.is_cpu:
            engine = open_on_cpu(record.engine, graph, folder, record.precision, concurrent_calls)
        else:
            engine = open_on_gpu(record.engine, graph, folder, manifest, device)
        if graph in manifest.torch_past_profiles and not device.is_cpu:
            engine = _TorchPastProfiles(graph, manifest, engine, TorchEngine(modules.load(graph)))
        engines[graph] = engine
    return engines


def open_on_cpu(
    engine: str, graph: str, model_folder: Path, precision: str = "fp32", concurrent_calls: int = 1
) -> Engine:
    """Opens a compiled graph on the CPU. ONNX Runtime stands in for TensorRT. Only OpenVINO uses `precision`."""
    if engine == OPENVINO:
        from .openvino_engine import OpenVinoEngine

        return OpenVinoEngine(model_folder / GRAPH_FILE, precision)
    from .onnx_runtime import OnnxEngine

    in_fp32 = model_folder / CPU_GRAPH_FILE
    return OnnxEngine(graph, in_fp32 if in_fp32.exists() else _onnx_file(model_folder), concurrent_calls)


def open_on_gpu(engine: str, graph: str, model_folder: Path, manifest: Manifest, device: Device) -> Engine:
    """Opens a compiled graph on a GPU, in TensorRT or ONNX Runtime."""
    # ONNX Runtime works on the host too, so can't be captured.
    captures = manifest.architecture.gets_cuda_graphs(graph) and engine == TENSORRT
    binder: Binder
    if engine != TENSORRT:
        from .onnx_runtime import OnnxBinder

        binder = OnnxBinder(graph, _onnx_file(model_folder), device)
    else:
        from .tensorrt_engine import TensorRtBinder
        from .tensorrt_library import import_tensorrt

        binder = TensorRtBinder(import_tensorrt(), model_folder / PLAN_FILE, device, context_for_each_binding=captures)
    return StagedEngine(graph, binder, manifest.architecture, manifest.profiles[graph], device, captures)


def on_device(engine: TorchEngine, graph: str, manifest: Manifest, device: Device) -> Engine:
    """Wraps a PyTorch UNet on a GPU, so that it gets CUDA graphs. Any other engine is returned as it is."""
    if device.is_cpu or not manifest.architecture.gets_cuda_graphs(graph):
        return engine
    return StagedEngine(graph, engine, manifest.architecture, manifest.profiles[graph], device, captures=True)


def run_arrays(engine: Engine, inputs: Arrays, outputs: Sequence[str] = OUTPUT, device: Device | None = None) -> Arrays:
    """Runs an engine once on numpy arrays, for checks. By default the engine is on the CPU."""
    device = device or Device()
    results = engine.run({name: device.upload(array) for name, array in inputs.items()}, outputs)
    return {name: result.cpu().numpy() for name, result in results.items()}


class _TorchPastProfiles:
    """Runs a compiled graph at the shapes that its profiles take, and PyTorch at any other."""

    def __init__(self, graph: str, manifest: Manifest, within: Engine, past: Engine) -> None:
        self._graph, self._manifest, self._within, self._past = graph, manifest, within, past

    def run(self, inputs: Tensors, outputs: Sequence[str] = OUTPUT) -> Tensors:
        shape = shape_of(self._graph, inputs, self._manifest.architecture)
        if any(profile.takes(shape) for profile in self._manifest.profiles[self._graph]):
            return self._within.run(inputs, outputs)
        return self._past.run(inputs, outputs)


def _onnx_file(model_folder: Path) -> Path:
    fused = model_folder / FUSED_GRAPH_FILE
    return fused if fused.exists() else model_folder / GRAPH_FILE
