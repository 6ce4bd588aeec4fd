"""NVIDIA's GPUs, through TensorRT or ONNX Runtime."""

import shlex
from collections import Counter
from copy import deepcopy
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...hardware import gpus
from ...pipeline.engines import CPU, CUDA, TENSORRT, tensorrt_library
from ...pipeline.models.architecture import GRAPHS, Architecture
from ...pipeline.spec.manifest import (
    CPU_CONFIG,
    EMBEDDED_CONFIG,
    FUSED_GRAPH_FILE,
    GRAPH_FILE,
    PLAN_FILE,
    Limits,
    Manifest,
    model_name,
)
from ...pipeline.spec.profiles import Profile
from ..target import ONNXRUNTIME, STOCK_CONFIG, Detection, HardwareError, Placement, Report, Target, in_python

if TYPE_CHECKING:
    from tritonclient.grpc.model_config_pb2 import ModelConfig

# Turing. Neither TensorRT 10.8 and later nor CUDA 13 runs on less.
OLDEST_GPU = (7, 5)
INSTALL_CUDA_EXTRA = "in a clone, run `pip uninstall -y onnxruntime onnxruntime-gpu && pip install '.[cuda]'`"


class Cuda(Target):
    rank = 1
    engines = (TENSORRT, ONNXRUNTIME)
    precisions = ("fp16", "fp32", "int8")
    provider = CUDA
    has_build = True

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
        else:
            require_cuda_provider()

    def fit(
        self, graph: str, folder: Path, engine: str, precision: str, architecture: Architecture, say: Report
    ) -> str:
        from ..passes.plain_attention import write_with_plain_attention

        if engine == TENSORRT:
            write_with_plain_attention(folder / GRAPH_FILE, folder / FUSED_GRAPH_FILE)
        return engine

    def plan_profiles(self, architecture: Architecture, limits: Limits) -> dict[str, list[Profile]]:
        from ..shapes import plan_profiles

        return plan_profiles(architecture, limits)

    def configs(self, part: str, config: "ModelConfig", manifest: Manifest) -> dict[str, "ModelConfig"]:
        if part not in GRAPHS:
            on_cpu = deepcopy(config)
            config.parameters["on_gpu"].string_value = "true"
            return {STOCK_CONFIG: config, CPU_CONFIG: on_cpu}

        from ..configs import warm_up_at

        on_cpu = in_python(config, CPU)
        profiles = manifest.profiles[part]
        # With no list of GPUs, Triton puts one instance on each.
        config.instance_group[0].kind = "KIND_GPU"
        warm_up_at(config, part, [profile.usual for profile in profiles], manifest.architecture)
        embedded = in_python(config, TENSORRT if manifest.engine == TENSORRT else self.provider)
        if manifest.engine == TENSORRT:
            config.backend = "tensorrt"
            # Unless they are listed, only the first is loaded.
            config.instance_group[0].profile.extend(map(str, range(len(profiles))))
            # Each profile has a context, and by default each context has the memory of the largest profile.
            config.parameters["execution_context_allocation_strategy"].string_value = "ON_PROFILE_CHANGE"
        else:
            # HEURISTIC and kSameAsRequested, as in the embedded engine. These override the accelerator's own block.
            config.parameters["cudnn_conv_algo_search"].string_value = "1"
            config.parameters["arena_extend_strategy"].string_value = "1"
        return {STOCK_CONFIG: config, EMBEDDED_CONFIG: embedded, CPU_CONFIG: on_cpu}

    def build(self, manifest: Manifest, staging: Path, repository: Path, report: Report) -> Manifest:
        from ..gpu.engines import build_plans, check_cuda_provider

        if manifest.engine != TENSORRT:
            check_cuda_provider(manifest, staging, report)
            return manifest
        return build_plans(require_tensorrt(), gpus.find_gpus().devices[0].kind, manifest, staging, repository, report)

    def place(self, manifest: Manifest, repository: Path, backends: dict[str, str]) -> Placement:
        devices = _require_gpus(
            manifest.engine,
            f"to run {manifest.name} slowly on the CPU give `ops serve` --allow-cpu, or export it with --target cpu",
        )
        where = f"on {len(devices)} x {devices[0].name}"
        if manifest.engine != TENSORRT:
            if "onnxruntime" in backends:
                return Placement(STOCK_CONFIG, f"Triton's onnxruntime backend {where}")
            require_cuda_provider()
            return Placement(EMBEDDED_CONFIG, f"ONNX Runtime {where}")

        rebuild = f"run `ops build --repository {shlex.quote(str(repository))}`"
        for graph in manifest.graphs:
            plan, path = manifest.plans.get(graph), repository / model_name(manifest.name, graph) / PLAN_FILE
            if not plan or not path.is_file() or path.stat().st_size != plan.size:
                raise HardwareError(f"{path} is {'incomplete' if plan else 'not built yet'}; {rebuild}")
            if plan.gpu != devices[0].kind:
                raise HardwareError(f"{path} was built for {plan.gpu}, and this is {devices[0].kind}; {rebuild}")
        plans, memory = manifest.plans.values(), min(gpu.memory for gpu in devices)
        built_by = {plan.tensorrt for plan in plans}
        # Triton's backend gives each profile its own scratch memory, and our engine shares it.
        stock_need = sum(plan.size + sum(plan.scratch_sizes) for plan in plans)
        shared_need = sum(plan.size + max(plan.scratch_sizes) for plan in plans)
        if built_by == {backends.get("tensorrt")} and stock_need < 0.9 * memory:
            return Placement(STOCK_CONFIG, f"Triton's tensorrt backend {where}")
        version = tensorrt_library.tensorrt_version(require_tensorrt())
        if built_by != {version}:
            raise HardwareError(
                f"{manifest.name} was built by TensorRT {', '.join(sorted(built_by))}, and this is {version}; {rebuild}"
            )
        if shared_need > memory:
            raise HardwareError(
                f"{manifest.name} needs {shared_need / 1e9:.1f} GB on the GPU, which has {memory / 1e9:.1f} GB; "
                "export it with --vae-tile 512, or a smaller --max-size"
            )
        aside = ""
        if "tensorrt" in backends:
            other = backends["tensorrt"] or "of an unknown version"
            why = f"would need {stock_need / 1e9:.1f} GB" if other == version else f"has TensorRT {other}"
            aside = f", through Python since Triton's own backend {why}"
        return Placement(EMBEDDED_CONFIG, f"TensorRT {version} {where}{aside}")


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

    if CUDA not in onnxruntime.get_available_providers():
        raise HardwareError(f"This ONNX Runtime is built for the CPU alone; {INSTALL_CUDA_EXTRA}")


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
