"""Rehearses `make bench-gpu` and `make test-gpu-worker` on the CPU, without what a bare CUDA machine may lack."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LACKING = (
    "accelerate aiohttp click cuda fastapi google grpc matplotlib onnx onnxruntime onnxscript openvino peft "
    "pillow_heif psutil pybase64 pytriton scipy skimage tensorrt_rtx_bindings tritonclient"
)
# Nor is sdtriton installed there, or a network at hand.
SITECUSTOMIZE = f"""
import socket, sys
sys.modules.update(dict.fromkeys({LACKING.split()}))
sys.meta_path[:] = [finder for finder in sys.meta_path if "sdtriton" not in getattr(finder, "__module__", "")]
del socket.getaddrinfo
"""


@pytest.fixture
def bare(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SITECUSTOMIZE)
    return os.environ | {"PYTHONPATH": str(tmp_path), "SDTRITON_TEST_DATA": ""}


def make(target, flags, environment=None, succeeds=True):
    command = ["make", target, f"PYTHON={sys.executable}", f"FLAGS={flags}"]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert (result.returncode == 0) == succeeds, result.stdout + result.stderr
    return result.stdout + result.stderr


def decibels(output):
    return {name: float(value) for name, value in re.findall(r"(.+): dB against diffusers in fp32 +([\d.]+)", output)}


@pytest.mark.slow
def test_the_benchmark(bare):
    # Time to spare, or a busy machine would skip rows.
    output = make("bench-gpu", "--rehearse --minutes 60 --only sd15 sd15-compiled sdxl demo-tensorrt", bare)
    assert set(decibels(output)) == {f"{case}, worker on PyTorch" for case in ("SD 1.5", "Five photos", "SDXL")}
    assert min(decibels(output).values()) > 50
    assert re.search(r"SD 1.5, worker on PyTorch: times diffusers eager +[\d.]+  goal: at least 1.8, ", output)
    assert re.search(r"SD 1.5, worker on PyTorch: times diffusers compiled +[\d.]+  goal: at least 1, ", output)
    assert "[demo-tensorrt] SKIPPED, for lack of tensorrt" in output


@pytest.mark.slow
def test_the_benchmarks_other_rows(bare):
    output = make("bench-gpu", "--rehearse --minutes 60 --only demo sdxl-compiled photos-compiled", bare)
    assert decibels(output)["Demo model, worker on PyTorch"] > 50
    assert output.count("diffusers, blocks compiled: seconds a picture") == 2


@pytest.mark.slow
def test_the_benchmarks_transformers(bare):
    output = make("bench-gpu", "--rehearse --minutes 60 --only sd35 klein z-image flux1", bare)
    assert len(decibels(output)) == output.count("worker on PyTorch: times diffusers eager") == 4
    assert min(decibels(output).values()) > 50


@pytest.mark.slow
def test_the_benchmarks_tensorrt_rows_keep_what_they_built(tmp_path):
    flags = f"--rehearse --minutes 60 --folder {tmp_path} --only sd15-tensorrt"
    output = make("bench-gpu", f"{flags} demo-tensorrt")
    assert set(decibels(output)) == {f"{case}, worker on TensorRT" for case in ("SD 1.5", "Five photos", "Demo model")}
    assert "Building" in output and "Building" not in make("bench-gpu", flags)


def test_the_benchmark_says_when_there_is_no_gpu(bare):
    assert "finds no GPU here" in make("bench-gpu", "", bare, succeeds=False)


@pytest.mark.slow
def test_the_workers_tests(bare):
    output = make("test-gpu-worker", "-k rehearsal -p no:cacheprovider", bare | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    assert int(re.search(r"(\d+) passed", output)[1]) >= 30
