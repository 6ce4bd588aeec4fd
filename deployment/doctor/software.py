"""Checks what is installed: Python's libraries, PyTorch, ONNX Runtime, TensorRT, Triton and Docker."""

import platform
import subprocess
from importlib.metadata import distributions

from ...client.errors import FixableError
from ...pipeline.engines.requirements import INSTALL_CUDA_EXTRA, require_tensorrt
from ...pipeline.engines.tensorrt_library import tensorrt_version
from ...runtime.numpy_check import require_numpy_1
from ...supervisor.installation import find_triton
from ..compose.docker import find_compose
from ..requirements import require_server_extra
from .check_result import CheckResult

_ONNX_RUNTIMES = ("onnxruntime", "onnxruntime-gpu", "onnxruntime-openvino")
_DOCKER_TIMEOUT_SECONDS = 10


def check_python() -> CheckResult:
    try:
        require_server_extra()
        require_numpy_1()
    except FixableError as error:
        return CheckResult.from_error("Python", "problem", error)
    return CheckResult("Python", "ok", f"{platform.python_version()}, with all that export and serving need")


def check_pytorch(has_gpu: bool) -> CheckResult:
    """Checks PyTorch. On a GPU it must support CUDA, since every engine's inputs and outputs are PyTorch tensors."""
    try:
        import torch
    except (ImportError, OSError) as error:
        return CheckResult("PyTorch", "problem", f"can't be loaded ({error})", "install the `server` or `cuda` extra")
    if not has_gpu:
        return CheckResult("PyTorch", "ok", torch.__version__)
    if not torch.version.cuda:
        fix = f"run `pip uninstall -y torch`; then, {INSTALL_CUDA_EXTRA}"
        return CheckResult("PyTorch", "problem", f"{torch.__version__}, which is built for the CPU alone", fix)
    found = f"{torch.__version__}, for CUDA {torch.version.cuda}"
    if not torch.cuda.is_available():
        return CheckResult("PyTorch", "problem", f"{found}, which can't use the GPU", "install a driver for that CUDA")
    return CheckResult("PyTorch", "ok", found)


def check_onnx_runtime(has_gpu: bool) -> CheckResult:
    """Checks that exactly one build of ONNX Runtime is installed, and that it can use the GPU if there is one."""
    versions = {(package.name or "").lower().replace("_", "-"): package.version for package in distributions()}
    installed = [name for name in _ONNX_RUNTIMES if name in versions]
    found = " and ".join(f"{name} {versions[name]}" for name in installed)
    wanted = "onnxruntime-gpu" if has_gpu else "onnxruntime"
    if len(installed) > 1:
        fix = f"run `pip uninstall -y {' '.join(installed)} && pip install {wanted}`"
        return CheckResult("ONNX Runtime", "problem", f"{found} have overwritten each other's files", fix)
    if not installed:
        return CheckResult("ONNX Runtime", "problem", "not installed", f"run `pip install {wanted}`")
    if has_gpu and wanted not in installed:
        return CheckResult("ONNX Runtime", "warning", f"{found}, which can't use the GPU", INSTALL_CUDA_EXTRA)
    return CheckResult("ONNX Runtime", "ok", found)


def check_tensorrt(has_gpu: bool) -> CheckResult:
    try:
        return CheckResult("TensorRT", "ok", tensorrt_version(require_tensorrt()))
    except FixableError as error:
        if has_gpu:
            return CheckResult.from_error("TensorRT", "problem", error)
        return CheckResult("TensorRT", "absent", f"{error.problem}, and only a GPU needs it")


def check_triton() -> CheckResult:
    try:
        triton = find_triton()
    except FixableError as error:
        return CheckResult.from_error("Triton", "problem", error)
    found = f"{triton.description}, with the backends: {', '.join(triton.backends)}"
    if triton.note:
        fix = "install sdtriton under that Triton's Python"
        return CheckResult("Triton", "warning", f"{found}. {triton.note}", fix)
    return CheckResult("Triton", "ok", found)


def check_docker(has_gpu: bool) -> CheckResult:
    try:
        query = ["docker", "info", "--format", "{{.ServerVersion}} {{range $name, $_ := .Runtimes}}{{$name}} {{end}}"]
        info = subprocess.run(query, capture_output=True, text=True, timeout=_DOCKER_TIMEOUT_SECONDS)
    except OSError:
        return CheckResult("Docker", "absent", "not installed, and only `ops deploy compose` needs it")
    except subprocess.TimeoutExpired:
        return CheckResult("Docker", "warning", f"no answer in {_DOCKER_TIMEOUT_SECONDS} s", "restart its daemon")
    if info.returncode or not info.stdout.split():
        return CheckResult("Docker", "warning", "its daemon can't be reached", "start it, and join the group `docker`")
    version, *runtimes = info.stdout.split()
    try:
        find_compose()
    except FixableError as error:
        return CheckResult.from_error("Docker", "warning", error)
    if has_gpu and "nvidia" not in runtimes:
        fix = "install NVIDIA's Container Toolkit, and run `sudo nvidia-ctk runtime configure --runtime=docker`"
        return CheckResult("Docker", "warning", f"{version}, without NVIDIA's runtime", fix)
    return CheckResult("Docker", "ok", f"{version}, with Compose")
