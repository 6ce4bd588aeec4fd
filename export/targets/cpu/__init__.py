from pathlib import Path

from ....client.reporting import Report
from ....hardware.errors import HardwareError as HardwareError
from ....pipeline.engines import ONNXRUNTIME, OPENVINO, TORCH
from ....pipeline.engines.requirements import require_cpu_precision
from ....pipeline.models.architecture import Architecture
from ....pipeline.spec.manifest import Manifest as Manifest
from ....supervisor.placement import Placement as Placement
from ....supervisor.placement import describe_engines as describe_engines
from ...target import AUTO, Detection, Target


class Cpu(Target):
    engines = (AUTO, ONNXRUNTIME, OPENVINO, TORCH)
    precisions = ("fp32", "bf16", "int8")

    def detect(self) -> Detection:
        return Detection(True, "nothing faster was found")

    def engines_for(self, precision: str) -> tuple[str, ...]:
        return {"bf16": (AUTO, OPENVINO), "int8": (AUTO, ONNXRUNTIME, OPENVINO)}.get(precision, self.engines)

    def require_builder(self, engine: str, precision: str) -> None:
        require_cpu_precision(precision)

    def adapt_graph(
        self, graph: str, folder: Path, engine: str, precision: str, architecture: Architecture, report: Report
    ) -> str:
        from .engines import adapt_to_cpu

        return adapt_to_cpu(graph, folder, engine, precision, architecture, report)


TARGET = Cpu()
