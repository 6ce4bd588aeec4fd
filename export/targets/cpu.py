from pathlib import Path
from typing import TYPE_CHECKING

from ...pipeline.engines import CPU, OPENVINO
from ...pipeline.models.architecture import GRAPHS, Architecture
from ...pipeline.spec.manifest import EMBEDDED_CONFIG, Manifest
from ..target import AUTO, ONNXRUNTIME, Detection, HardwareError, Placement, Report, Target

if TYPE_CHECKING:
    from tritonclient.grpc.model_config_pb2 import ModelConfig

_TITLES = {ONNXRUNTIME: "ONNX Runtime", OPENVINO: "OpenVINO"}


class Cpu(Target):
    engines = (AUTO, ONNXRUNTIME, OPENVINO)
    precisions = ("fp32", "bf16", "int8")
    provider = CPU

    def detect(self) -> Detection:
        return Detection(True, "nothing faster was found")

    def engines_for(self, precision: str) -> tuple[str, ...]:
        return (AUTO, OPENVINO) if precision == "bf16" else self.engines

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

    def configs(self, part: str, config: "ModelConfig", manifest: Manifest) -> dict[str, "ModelConfig"]:
        configs = super().configs(part, config, manifest)
        if part in GRAPHS and manifest.graphs[part].engine == OPENVINO:
            parameters = configs[EMBEDDED_CONFIG].parameters
            parameters["engine"].string_value = OPENVINO
            parameters["precision"].string_value = manifest.graphs[part].precision
        return configs

    def place(self, manifest: Manifest, repository: Path, backends: dict[str, str]) -> Placement:
        self.require_builder(manifest.engine, manifest.precision)
        engines = sorted({_TITLES[record.engine] for record in manifest.graphs.values()})
        return Placement(EMBEDDED_CONFIG, f"{' and '.join(engines)} on the CPU")


TARGET = Cpu()
