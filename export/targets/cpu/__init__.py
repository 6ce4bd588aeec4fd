"""The `cpu` target."""

from pathlib import Path

from ....client.reporting import Report
from ....pipeline.engines import ONNXRUNTIME, OPENVINO, TORCH
from ....pipeline.engines.requirements import require_cpu_precision
from ....pipeline.models.architecture import Architecture
from ...target import AUTO, Detection, Target


class Cpu(Target):
    """Runs the graphs on the CPU, through ONNX Runtime, OpenVINO or PyTorch. It needs no build."""

    engines = (AUTO, ONNXRUNTIME, OPENVINO, TORCH)
    precisions = ("fp32", "bf16", "int8")

    def detect(self) -> Detection:
        return Detection(True, "nothing faster was found")

    def engines_for(self, precision: str) -> tuple[str, ...]:
        if precision == "bf16":
            return AUTO, OPENVINO
        if precision == "int8":
            return AUTO, ONNXRUNTIME, OPENVINO
        return self.engines

    def require_builder(self, engine: str, precision: str) -> None:
        require_cpu_precision(precision)

    def adapt_graph(
        self, graph: str, folder: Path, engine: str, precision: str, architecture: Architecture, report: Report
    ) -> str:
        from .engines import adapt_to_cpu

        return adapt_to_cpu(graph, folder, engine, precision, architecture, report)


TARGET = Cpu()
