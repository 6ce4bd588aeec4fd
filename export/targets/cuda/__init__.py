"""The `cuda` target."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

from ....client.reporting import Report
from ....hardware import gpus
from ....pipeline.engines import ONNXRUNTIME, TENSORRT, TORCH
from ....pipeline.engines.requirements import (
    require_cuda_provider,
    require_gpus,
    require_tensorrt,
    require_torch_for_cuda,
)
from ....pipeline.models.architecture import Architecture
from ....pipeline.spec.manifest import FUSED_GRAPH_FILE, GRAPH_FILE, ON_GPU_PARAMETER, Manifest
from ...target import Detection, Target

if TYPE_CHECKING:
    from tritonclient.grpc.model_config_pb2 import ModelConfig

    from ...memory.memory_plan import MemoryPlan
    from ...output.staging import Staging


class Cuda(Target):
    """Runs the graphs on NVIDIA GPUs, through TensorRT, ONNX Runtime or PyTorch."""

    rank = 1
    engines = (TENSORRT, ONNXRUNTIME, TORCH)
    precisions = ("fp16", "fp32", "int8", "bf16")
    has_build = True
    on_gpu = True

    def detect(self) -> Detection:
        found = gpus.find_gpus()
        if not found.devices:
            return Detection(False, f"no GPU was found ({found.why_none})")
        counts = Counter(gpu.name for gpu in found.devices)
        return Detection(
            True, "this machine has " + " and ".join(f"{count} x {name}" for name, count in counts.items())
        )

    def engines_for(self, precision: str) -> tuple[str, ...]:
        # ONNX Runtime's CUDA provider would turn int8 back into floats.
        return (TENSORRT,) if precision == "int8" else self.engines

    def require_builder(self, engine: str, precision: str) -> None:
        require_gpus(
            engine, "run `ops build` on the GPU's machine (after `ops export --defer-build`), or use --target cpu"
        )
        if engine == TENSORRT:
            require_tensorrt()
        elif engine == ONNXRUNTIME:
            require_cuda_provider()
        require_torch_for_cuda()

    def adapt_graph(
        self, graph: str, folder: Path, engine: str, precision: str, architecture: Architecture, report: Report
    ) -> str:
        from ...passes.plain_attention import write_with_plain_attention

        if engine == TENSORRT:
            write_with_plain_attention(folder / GRAPH_FILE, folder / FUSED_GRAPH_FILE)
        return engine

    def gpu_memory(self) -> tuple[int, int]:
        devices = require_gpus(TORCH, "say with --gpu-memory how much memory to plan for")
        return min(gpu.memory for gpu in devices), min(map(gpus.free_memory, range(len(devices))))

    def configure_stage(self, config: "ModelConfig") -> None:
        config.parameters[ON_GPU_PARAMETER].string_value = "true"

    def configure_graph(self, graph: str, config: "ModelConfig", manifest: Manifest) -> None:
        from ....model_repository.configs import warm_up_at

        profiles = manifest.profiles[graph]
        # With no list of GPUs, Triton puts one instance on each.
        config.instance_group[0].kind = "KIND_GPU"
        warm_up_at(config, graph, [profile.opt_shape for profile in profiles], manifest.architecture)
        if manifest.graphs[graph].engine == TENSORRT:
            config.backend = "tensorrt"
            # Unless they are listed, only the first is loaded.
            config.instance_group[0].profile.extend(map(str, range(len(profiles))))
            # Each profile has a context, and by default each context has the memory of the largest profile.
            config.parameters["execution_context_allocation_strategy"].string_value = "ON_PROFILE_CHANGE"
        else:
            # HEURISTIC and kSameAsRequested, as in our own engine. These override the accelerator's own block.
            config.parameters["cudnn_conv_algo_search"].string_value = "1"
            config.parameters["arena_extend_strategy"].string_value = "1"

    def build(
        self, manifest: Manifest, memory_plan: "MemoryPlan | None", staging: "Staging", report: Report
    ) -> Manifest:
        from .engines import EngineBuilder

        return EngineBuilder(manifest, memory_plan, staging, report).build()


TARGET = Cuda()
