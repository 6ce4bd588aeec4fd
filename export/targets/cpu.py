from pathlib import Path

from ...pipeline.engines import ONNXRUNTIME, OPENVINO, TORCH
from ...pipeline.models.architecture import Architecture
from ...pipeline.spec.manifest import Manifest
from ..target import AUTO, Detection, HardwareError, Placement, Report, Target, describe_engines


class Cpu(Target):
    engines = (AUTO, ONNXRUNTIME, OPENVINO, TORCH)
    precisions = ("fp32", "bf16", "int8")

    def detect(self) -> Detection:
        return Detection(True, "nothing faster was found")

    def engines_for(self, precision: str) -> tuple[str, ...]:
        return {"bf16": (AUTO, OPENVINO), "int8": (AUTO, ONNXRUNTIME, OPENVINO)}.get(precision, self.engines)

    def require_builder(self, engine: str, precision: str) -> None:
        if precision == "bf16":
            from ...pipeline.engines.openvino_engine import cpu_has_bf16

            if not cpu_has_bf16():
                raise HardwareError("This CPU has no bf16 instructions; export with --precision fp32")

    def fit(
        self, graph: str, folder: Path, engine: str, precision: str, architecture: Architecture, say: Report
    ) -> str:
        from ..cpu_engines import fit_to_cpu

        return fit_to_cpu(graph, folder, engine, precision, architecture, say)

    def place(self, manifest: Manifest, repository: Path) -> Placement:
        self.require_builder(manifest.engine, manifest.precision)
        return Placement(("cpu",), f"{describe_engines(manifest)} on the CPU")


TARGET = Cpu()
