"""Choosing a target. Missing hardware is named, and nothing falls back in silence."""

import os
import subprocess
from pathlib import Path

import pytest
import torch

from sdtriton.client import ServerError
from sdtriton.export import targets
from sdtriton.export.target import detect_target, find_targets
from sdtriton.export.targets import cuda
from sdtriton.hardware import gpus
from sdtriton.hardware.errors import HardwareError
from sdtriton.pipeline.engines.device import Device
from sdtriton.pipeline.engines.onnx_runtime import OnnxBinder
from sdtriton.pipeline.spec.manifest import GRAPH_FILE
from support.commands import FREE_PORTS, error_of, ops
from support.gpus import L4, P4, T4, pretend_gpus


def test_auto_says_what_it_picks_and_why(tmp_path, monkeypatch):
    output = ops("export", "--model", "./absent", status=1, cwd=tmp_path).stderr
    assert output.startswith("Target: cpu, since no GPU was found (")
    pretend_gpus(monkeypatch, L4, L4)
    assert detect_target() == (cuda.TARGET, "this machine has 2 x NVIDIA L4")


def test_a_cuda_export_without_a_gpu_stops_before_any_download(tmp_path):
    offline = {**os.environ, "HF_HOME": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1"}
    message = error_of("export", "--target", "cuda", cwd=tmp_path, env=offline)
    assert "needs a GPU" in message and "--defer-build" in message and "--target cpu" in message
    assert not list(tmp_path.iterdir())


def test_a_cuda_repository_without_a_gpu(cuda_repository):
    message = error_of("serve", "--repository", cuda_repository, *FREE_PORTS)
    assert "needs a GPU" in message and "--allow-cpu" in message
    assert "on the GPU's machine" in error_of("build", "--repository", cuda_repository)


def test_a_cpu_repository_needs_no_build(demo_repository):
    assert "needs no build" in ops("build", "--repository", demo_repository).stderr
    assert "holds sd, not other" in error_of("build", "--repository", demo_repository, "--name", "other", status=2)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--target inferentia", "'auto', 'cpu', 'cuda'"),
        ("--target cpu --engine tensorrt", "cpu offers auto, onnxruntime, openvino"),
        ("--precision bf16 --engine onnxruntime", "bf16 needs openvino"),
        ("--target cuda --precision int8 --engine onnxruntime", "int8 needs tensorrt"),
        ("--vae-tile 100", "not a multiple of 32"),
        ("--precision fp16", "cpu offers fp32"),
        ("--defer-build", "is for --target cuda"),
        ("--target cpu --gpu-memory 8", "is for --target cuda"),
        ("--gpu-memory 0", "--gpu-memory"),
        ("--gpu-memory nan", "no card's memory"),
        ("--gpu-memory 8192", "no card's memory"),
        ("--json", "is for --dry-run"),
    ],
)
def test_a_wrong_choice_gets_the_right_ones(flags, words, tmp_path):
    assert words in error_of("export", "--model", "demo", *flags.split(), status=2, cwd=tmp_path)


@pytest.mark.parametrize(
    ("devices", "engine", "words"),
    [
        ([P4], "tensorrt", "Tesla P4 .* too old"),
        ([L4, T4], "tensorrt", "one kind of GPU.*CUDA_VISIBLE_DEVICES"),
        ([L4], "tensorrt", r"TensorRT is not installed.*\[cuda\]"),
        ([L4, T4], "onnxruntime", r"built for the CPU alone.*\[cuda\]"),
    ],
)
def test_what_a_gpu_machine_lacks_is_named(monkeypatch, devices, engine, words):
    pretend_gpus(monkeypatch, *devices)
    with pytest.raises(HardwareError, match=words):
        cuda.TARGET.require_builder(engine, "fp16")


def test_a_pytorch_without_cuda_is_named(monkeypatch):
    monkeypatch.setattr(gpus, "find_gpus", lambda: gpus.Gpus((L4,)))
    assert gpus.torch_has_cuda() == bool(torch.version.cuda)
    monkeypatch.setattr(gpus, "torch_has_cuda", lambda: False)
    with pytest.raises(HardwareError, match="PyTorch is built for the CPU alone"):
        cuda.TARGET.require_builder("torch", "fp16")


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_onnx_runtime_may_not_take_to_the_cpu(cuda_repository):
    with pytest.raises(ServerError, match="could not load its CUDAExecutionProvider"):
        OnnxBinder("text_encoder", cuda_repository / "sd_text_encoder" / GRAPH_FILE, Device())


def test_a_driver_that_hides_its_gpus(monkeypatch):
    from cuda.bindings import driver

    monkeypatch.setattr(driver, "cuDriverGetVersion", lambda: (driver.CUresult.CUDA_SUCCESS, 12080))
    monkeypatch.setattr(driver, "cuInit", lambda flags: (driver.CUresult.CUDA_ERROR_NO_DEVICE,))
    why = "cuInit failed with CUDA_ERROR_NO_DEVICE, CUDA_VISIBLE_DEVICES is ''"
    assert gpus.find_gpus() == gpus.Gpus((), (12, 8), why)


def test_a_new_target_is_one_module(tmp_path, monkeypatch):
    (tmp_path / "rocm.py").write_text(
        "from ..target import Detection, Target\n"
        "class Rocm(Target):\n"
        "    rank = 1\n"
        "    def detect(self): return Detection(True, 'this machine has a Radeon')\n"
        "TARGET = Rocm()\n"
    )
    monkeypatch.setattr(targets, "__path__", [*targets.__path__, str(tmp_path)])
    assert list(find_targets()) == ["cpu", "cuda", "rocm"]
    assert detect_target()[0].name == "rocm"


def test_make_test_gpu_fails_without_a_gpu(tmp_path):
    (tmp_path / "nvidia-smi").symlink_to("/bin/false")
    environment = {**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    root = Path(__file__).parents[2]
    result = subprocess.run(["make", "test-gpu"], cwd=root, env=environment, capture_output=True, text=True)
    assert result.returncode and "needs an NVIDIA GPU" in result.stderr
