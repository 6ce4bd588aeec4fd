"""Chooses a graph's engine on this CPU, and optimises the graph for that engine."""

from pathlib import Path

from ....client.reporting import Report
from ....hardware.cgroups import free_memory
from ....pipeline.engines import ONNXRUNTIME, OPENVINO
from ....pipeline.engines.opening import open_on_cpu
from ....pipeline.models.architecture import Architecture
from ....pipeline.spec.graph_inputs import input_shapes
from ....pipeline.spec.manifest import GRAPH_FILE
from ....pipeline.spec.profiles import Shape
from ...passes.cfg_prefix import share_cfg_prefix
from ...passes.editing import read_graph, write_graph
from ...passes.lora_bypass import bypass_unused_loras
from ...passes.winograd import has_wide_convolutions, use_winograd
from ...target import AUTO
from ...tracing.timing import CLEAR_GAIN, time_graph


def adapt_to_cpu(
    graph: str, folder: Path, engine: str, precision: str, architecture: Architecture, report: Report
) -> str:
    """Rewrites the graph in `folder`, and returns its engine.

    With `auto` that is ONNX Runtime, unless OpenVINO runs the graph clearly faster without ONNX Runtime's rewrites.
    """
    path = folder / GRAPH_FILE
    model = read_graph(path)
    # In a narrow graph it is the number of operators that costs, and these rewrites add some.
    is_wide = has_wide_convolutions(model)
    # SDXL's two halves of a CFG batch differ from the first layer on, and an LCM has no second half.
    if graph == "unet" and is_wide and "conditions" not in input_shapes(graph, Shape(1, 1, 1, 1), architecture):
        share_cfg_prefix(model, architecture.lora_inputs(graph))
        write_graph(model, path)
    if engine == OPENVINO or precision == "bf16":
        return OPENVINO
    for_openvino = path.read_bytes()
    openvino_seconds = None
    if engine == AUTO and (is_wide or precision == "int8"):
        report("timing OpenVINO and ONNX Runtime")
        openvino_seconds = _time_openvino(graph, folder, precision, architecture, report)
    if is_wide:
        use_winograd(model)
    if lora_inputs := architecture.lora_inputs(graph):
        bypass_unused_loras(model, lora_inputs)
    write_graph(model, path)
    if openvino_seconds is None:
        return ONNXRUNTIME
    seconds = time_graph(open_on_cpu(ONNXRUNTIME, graph, folder), graph, architecture)
    report(f"ONNX Runtime takes {seconds:.3g} s, and OpenVINO {openvino_seconds:.3g} s")
    # OpenVINO holds the weights twice, so ONNX Runtime wins a tie.
    if seconds < CLEAR_GAIN * openvino_seconds:
        return ONNXRUNTIME
    path.write_bytes(for_openvino)
    return OPENVINO


def _time_openvino(
    graph: str, folder: Path, precision: str, architecture: Architecture, report: Report
) -> float | None:
    """Returns the seconds of one call in OpenVINO, or None if it can't be tried."""
    weights = sum(file.stat().st_size for file in (folder / GRAPH_FILE).parent.iterdir())
    if 3 * weights > free_memory():
        report("OpenVINO is not tried, for lack of memory")
        return None
    try:
        return time_graph(open_on_cpu(OPENVINO, graph, folder, precision=precision), graph, architecture)
    except RuntimeError as error:
        report(f"OpenVINO can't run it ({' '.join(str(error).split())[-200:]})")
        return None
