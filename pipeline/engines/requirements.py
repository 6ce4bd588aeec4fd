"""What each engine needs of this machine. Export and serving both check it first, to say what is missing."""

from typing import Any

from ...hardware import gpus
from ...hardware.errors import HardwareError
from . import TENSORRT, tensorrt_library

# Turing. Neither TensorRT 10.8 and later nor CUDA 13 runs on less.
OLDEST_GPU = (7, 5)


INSTALL_CUDA_EXTRA = "in a clone, run `pip uninstall -y onnxruntime onnxruntime-gpu && pip install '.[cuda]'`"


def require_tensorrt() -> Any:
    """Returns the TensorRT module, or raises HardwareError."""
    try:
        trt = tensorrt_library.import_tensorrt()
    except ImportError as error:
        problem = "is not installed" if isinstance(error, ModuleNotFoundError) else f"can't be loaded ({error})"
        raise HardwareError(f"TensorRT {problem}", fix=INSTALL_CUDA_EXTRA) from error
    return trt


def require_cuda_provider() -> None:
    import onnxruntime

    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        raise HardwareError("This ONNX Runtime is built for the CPU alone", fix=INSTALL_CUDA_EXTRA)


def require_torch_for_cuda() -> None:
    """Every engine needs this on a GPU, since its inputs and outputs are PyTorch's tensors."""
    if not gpus.torch_has_cuda():
        raise HardwareError(
            "This PyTorch is built for the CPU alone", fix="install one for CUDA, as pytorch.org describes"
        )


def require_gpus(engine: str, fix_if_none: str) -> tuple[gpus.Gpu, ...]:
    """Returns the GPUs, or raises HardwareError if there are none or the engine can't use them."""
    found = gpus.find_gpus()
    if not found.devices:
        raise HardwareError(f"The cuda target needs a GPU, and none was found ({found.why_none})", fix=fix_if_none)
    for gpu in found.devices:
        if gpu.compute_capability < OLDEST_GPU:
            raise HardwareError(
                f"{gpu.kind} is too old for the cuda target, which needs 7.5",
                fix="leave it out of CUDA_VISIBLE_DEVICES, or use --target cpu",
            )
    kinds = sorted({gpu.kind for gpu in found.devices})
    if engine == TENSORRT and len(kinds) > 1:
        raise HardwareError(
            f"A TensorRT plan suits one kind of GPU, and this machine has {' and '.join(kinds)}",
            fix="pick one kind with CUDA_VISIBLE_DEVICES, or export with --engine onnxruntime",
        )
    return found.devices


def require_cpu_precision(precision: str) -> None:
    if precision == "bf16":
        from .openvino_engine import cpu_has_bf16

        if not cpu_has_bf16():
            raise HardwareError("This CPU has no bf16 instructions", fix="export with --precision fp32")
