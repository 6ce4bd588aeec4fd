"""What is installed: PyTorch, ONNX Runtime, TensorRT and Docker."""

import platform
import subprocess
from importlib.metadata import distributions

from ...client.fixable_error import FixableError
from ...pipeline.engines.requirements import INSTALL_CUDA_EXTRA, require_tensorrt
from ...pipeline.engines.tensorrt_library import tensorrt_version
from ..compose.docker import find_compose
from ..requirements import require_server_extra
from .check_result import Finding

_ONNX_RUNTIMES = ("onnxruntime", "onnxruntime-gpu", "onnxruntime-openvino")
_DOCKER_SECONDS = 10


def check_python() -> Finding:
    from ...runtime.numpy_check import require_numpy_1

    try:
        require_server_extra()
        require_numpy_1()
    except FixableError as error:
        return Finding.from_error("Python", "problem", error)
    return Finding("Python", "ok", f"{platform.python_version()}, with all that export and serving need")


def check_pytorch(has_gpu: bool) -> Finding:
    """On a GPU every engine needs it, since its tensors hold their inputs and outputs."""
    try:
        import torch
    except (ImportError, OSError) as error:
        return Finding("PyTorch", "problem", f"can't be loaded ({error})", "install the `server` or `cuda` extra")
    if not has_gpu:
        return Finding("PyTorch", "ok", torch.__version__)
    if not torch.version.cuda:
        cure = f"run `pip uninstall -y torch`; then, {INSTALL_CUDA_EXTRA}"
        return Finding("PyTorch", "problem", f"{torch.__version__}, which is built for the CPU alone", cure)
    found = f"{torch.__version__}, for CUDA {torch.version.cuda}"
    if not torch.cuda.is_available():
        return Finding("PyTorch", "problem", f"{found}, which can't use the GPU", "install a driver for that CUDA")
    return Finding("PyTorch", "ok", found)


def check_onnx_runtime(has_gpu: bool) -> Finding:
    versions = {(package.name or "").lower().replace("_", "-"): package.version for package in distributions()}
    installed = [name for name in _ONNX_RUNTIMES if name in versions]
    found = " and ".join(f"{name} {versions[name]}" for name in installed)
    wanted = "onnxruntime-gpu" if has_gpu else "onnxruntime"
    if len(installed) > 1:
        cure = f"run `pip uninstall -y {' '.join(installed)} && pip install {wanted}`"
        return Finding("ONNX Runtime", "problem", f"{found} have overwritten each other's files", cure)
    if not installed:
        return Finding("ONNX Runtime", "problem", "not installed", f"run `pip install {wanted}`")
    if has_gpu and wanted not in installed:
        return Finding("ONNX Runtime", "warning", f"{found}, which can't use the GPU", INSTALL_CUDA_EXTRA)
    return Finding("ONNX Runtime", "ok", found)


def check_tensorrt(has_gpu: bool) -> Finding:
    try:
        return Finding("TensorRT", "ok", tensorrt_version(require_tensorrt()))
    except FixableError as error:
        finding = Finding.from_error("TensorRT", "problem", error)
        return finding if has_gpu else Finding("TensorRT", "absent", f"{finding.found}, and only a GPU needs it")


def check_docker(has_gpu: bool) -> Finding:
    try:
        query = ["docker", "info", "--format", "{{.ServerVersion}} {{range $name, $_ := .Runtimes}}{{$name}} {{end}}"]
        info = subprocess.run(query, capture_output=True, text=True, timeout=_DOCKER_SECONDS)
    except OSError:
        return Finding("Docker", "absent", "not installed, and only `ops deploy compose` needs it")
    except subprocess.TimeoutExpired:
        return Finding("Docker", "warning", f"no answer in {_DOCKER_SECONDS} s", "restart its daemon")
    if info.returncode or not info.stdout.split():
        return Finding("Docker", "warning", "its daemon can't be reached", "start it, and join the group `docker`")
    version, *runtimes = info.stdout.split()
    try:
        find_compose()
    except FixableError as error:
        return Finding.from_error("Docker", "warning", error)
    if has_gpu and "nvidia" not in runtimes:
        cure = "install NVIDIA's Container Toolkit, and run `sudo nvidia-ctk runtime configure --runtime=docker`"
        return Finding("Docker", "warning", f"{version}, without NVIDIA's runtime", cure)
    return Finding("Docker", "ok", f"{version}, with Compose")
