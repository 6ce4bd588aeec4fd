"""NVIDIA's GPUs, through TensorRT, ONNX Runtime or PyTorch."""

import shlex
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...hardware import gpus
from ...pipeline.engines import ONNXRUNTIME, TENSORRT, TORCH, tensorrt_library
from ...pipeline.models.architecture import Architecture
from ...pipeline.spec.manifest import (
    FUSED_GRAPH_FILE,
    GRAPH_FILE,
    ON_GPU_PARAMETER,
    PLAN_FILE,
    Manifest,
    model_name,
)
from ..target import Detection, HardwareError, Placement, Report, Target, describe_engines

if TYPE_CHECKING:
    from tritonclient.grpc.model_config_pb2 import ModelConfig

    from ..memory.plan import MemoryPlan
    from ..staging import Staging

# Turing. Neither TensorRT 10.8 and later nor CUDA 13 runs on less.
OLDEST_GPU = (7, 5)
INSTALL_CUDA_EXTRA = "in a clone, run `pip uninstall -y onnxruntime onnxruntime-gpu && pip install '.[cuda]'`"


class Cuda(Target):
    rank = 1
    engines = (TENSORRT, ONNXRUNTIME, TORCH)
    precisions = ("fp16", "fp32", "int8")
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
        _require_gpus(
            engine, "run `ops build` on the GPU's machine (after `ops export --defer-build`), or use --target cpu"
        )
        if engine == TENSORRT:
            require_tensorrt()
        elif engine == ONNXRUNTIME:
            require_cuda_provider()
        _require_torch_for_cuda()

    def fit(
        self, graph: str, folder: Path, engine: str, precision: str, architecture: Architecture, say: Report
    ) -> str:
        from ..passes.plain_attention import write_with_plain_attention

        if engine == TENSORRT:
            write_with_plain_attention(folder / GRAPH_FILE, folder / FUSED_GRAPH_FILE)
        return engine

    def gpu_memory(self) -> tuple[int, int]:
        devices = _require_gpus(TORCH, "say with --gpu-memory how much memory to plan for")
        return min(gpu.memory for gpu in devices), min(map(gpus.free_memory, range(len(devices))))

    def configure_stage(self, config: "ModelConfig") -> None:
        config.parameters[ON_GPU_PARAMETER].string_value = "true"

    def configure_graph(self, graph: str, config: "ModelConfig", manifest: Manifest) -> None:
        from ..configs import warm_up_at

        profiles = manifest.profiles[graph]
        # With no list of GPUs, Triton puts one instance on each.
        config.instance_group[0].kind = "KIND_GPU"
        warm_up_at(config, graph, [profile.usual for profile in profiles], manifest.architecture)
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

    def build(self, manifest: Manifest, plan: "MemoryPlan | None", staging: "Staging", report: Report) -> Manifest:
        from ..gpu.engines import EngineBuilder

        return EngineBuilder(manifest, plan, staging, report).build()

    def place(self, manifest: Manifest, repository: Path) -> Placement:
        engines = {record.engine for record in manifest.graphs.values()}
        devices = _require_gpus(
            TENSORRT if TENSORRT in engines else manifest.engine,
            f"to run {manifest.name} slowly on the CPU give `ops serve` --allow-cpu, or export it with --target cpu",
        )
        if ONNXRUNTIME in engines:
            require_cuda_provider()
        if TENSORRT in engines:
            _require_plans(manifest, repository, devices[0])
        _require_torch_for_cuda()
        names = tuple(f"cuda:{index}" for index in range(len(devices)))
        return Placement(names, f"{describe_engines(manifest)} on {len(devices)} x {devices[0].name}")


def _require_plans(manifest: Manifest, repository: Path, gpu: gpus.Gpu) -> None:
    rebuild = f"run `ops build --repository {shlex.quote(str(repository))}`"
    built_by = set()
    for graph in (graph for graph, record in manifest.graphs.items() if record.engine == TENSORRT):
        plan, path = manifest.plans.get(graph), repository / model_name(manifest.name, graph) / PLAN_FILE
        if not plan or not path.is_file() or path.stat().st_size != plan.size:
            raise HardwareError(f"{path} is {'incomplete' if plan else 'not built yet'}; {rebuild}")
        if plan.gpu != gpu.kind:
            raise HardwareError(f"{path} was built for {plan.gpu}, and this is {gpu.kind}; {rebuild}")
        built_by.add(plan.tensorrt)
    version = tensorrt_library.tensorrt_version(require_tensorrt())
    if built_by != {version}:
        raise HardwareError(
            f"{manifest.name} was built by TensorRT {', '.join(sorted(built_by))}, and this is {version}; {rebuild}"
        )


def require_tensorrt() -> Any:
    try:
        trt = tensorrt_library.import_tensorrt()
    except ImportError as error:
        problem = "is not installed" if isinstance(error, ModuleNotFoundError) else f"can't be loaded ({error})"
        raise HardwareError(f"TensorRT {problem}; {INSTALL_CUDA_EXTRA}") from error
    if not hasattr(trt.ICudaEngine, "device_memory_size_v2"):
        raise HardwareError(f"TensorRT {trt.__version__} is too old; {INSTALL_CUDA_EXTRA}")
    return trt


def require_cuda_provider() -> None:
    import onnxruntime

    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        raise HardwareError(f"This ONNX Runtime is built for the CPU alone; {INSTALL_CUDA_EXTRA}")


def _require_torch_for_cuda() -> None:
    """Every engine's tensors are PyTorch's."""
    if not gpus.torch_has_cuda():
        raise HardwareError("This PyTorch is built for the CPU alone; install one for CUDA, as pytorch.org describes")


def _require_gpus(engine: str, cure_for_none: str) -> tuple[gpus.Gpu, ...]:
    found = gpus.find_gpus()
    if not found.devices:
        raise HardwareError(f"The cuda target needs a GPU, and none was found ({found.why_none}); {cure_for_none}")
    for gpu in found.devices:
        if gpu.compute_capability < OLDEST_GPU:
            raise HardwareError(
                f"{gpu.kind} is too old for the cuda target, which needs 7.5; "
                "leave it out of CUDA_VISIBLE_DEVICES, or use --target cpu"
            )
    kinds = sorted({gpu.kind for gpu in found.devices})
    if engine == TENSORRT and len(kinds) > 1:
        raise HardwareError(
            f"A TensorRT plan suits one kind of GPU, and this machine has {' and '.join(kinds)}; "
            "pick one kind with CUDA_VISIBLE_DEVICES, or export with --engine onnxruntime"
        )
    return found.devices


TARGET = Cuda()
