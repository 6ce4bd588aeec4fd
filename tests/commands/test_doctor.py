import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from sdtriton.client import SdtritonError
from sdtriton.deployment.doctor.checks import run_checks
from sdtriton.model_repository.manifest_file import read_manifest
from sdtriton.pipeline.spec.manifest import Limits
from sdtriton.supervisor.shared_memory import check_shared_memory
from sdtriton.supervisor.triton_server import TritonServer
from support.commands import ops
from support.gpus import L4, P4, pretend_gpus


@pytest.fixture(autouse=True)
def docker(tmp_path, monkeypatch):
    """In place of any real one, so that no test reaches a daemon."""
    path = tmp_path / "bin/docker"
    path.parent.mkdir()
    path.write_text("#!/bin/sh\necho 29.0.0 runc\n")
    path.chmod(0o755)
    monkeypatch.setenv("PATH", f"{path.parent}:{os.environ['PATH']}")
    return path


def doctor(*flags, **options):
    return {
        check["subject"]: check for check in json.loads(ops("doctor", "--json", *flags, **options).stdout)["checks"]
    }


def plain_ops(*arguments):
    """Runs `ops` as if only the plain client were installed."""
    extras = "torch diffusers transformers tokenizers safetensors huggingface_hub onnx onnxruntime psutil pytriton cuda"
    extras += " fastapi starlette uvicorn cachetools jinja2 skimage matplotlib"
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({extras.split()})); from sdtriton.ops.cli import main; main()"
    )
    return subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)


def check_results():
    return {result.subject: result for result in run_checks(None)}


def test_a_sound_machine_with_no_gpu(demo_repository):
    checks = doctor(
        "--repository", demo_repository, preexec_fn=lambda: os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    )
    assert "usable cores: 1" in checks["CPU"]["found"]
    assert {"Memory", "GPU", "TensorRT", "Triton", "Docker", "/dev/shm", "ONNX Runtime"} < set(checks)
    assert checks["Pipeline sd"]["status"] == "ok"


def test_a_repository_that_cannot_run_here(cuda_repository, tmp_path):
    report = ops("doctor", "--repository", cuda_repository, status=1).stdout
    assert (
        "problem  Pipeline sd" in report and "Cure: to run sd slowly on the CPU give `ops serve` --allow-cpu" in report
    )
    assert "ops export" in doctor("--repository", tmp_path / "absent", status=1)["Repository"]["cure"]


def test_the_plain_client_is_told_what_it_lacks(cuda_repository):
    report = json.loads(plain_ops("doctor", "--json", "--repository", cuda_repository).stdout)
    assert "[server]" in next(check for check in report["checks"] if check["subject"] == "Python")["cure"]


def test_the_plain_client_deploys_a_model_or_a_repository(demo_repository):
    assert plain_ops("deploy", "compose", "--model", "demo", "--dry-run").returncode == 0
    assert plain_ops("deploy", "compose", "--repository", demo_repository, "--dry-run").returncode == 0


def test_both_onnx_runtimes(tmp_path):
    (tmp_path / "onnxruntime_gpu-1.0.dist-info").mkdir()
    (tmp_path / "onnxruntime_gpu-1.0.dist-info/METADATA").write_text("Name: onnxruntime-gpu\nVersion: 1.0\n")
    check = doctor(status=1, cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(tmp_path)})["ONNX Runtime"]
    assert "overwritten" in check["found"] and "pip uninstall -y onnxruntime onnxruntime-gpu" in check["cure"]


def test_a_gpu_machine_that_is_not_set_up(monkeypatch):
    pretend_gpus(monkeypatch, L4, P4, cuda_version=(12, 4))
    found = check_results()
    assert found["GPU 0"].status == "ok" and "24.0 GB" in found["GPU 0"].found
    assert [found[subject].status for subject in ("GPU 1", "Driver", "TensorRT")] == ["problem"] * 3
    assert "Container Toolkit" in found["Docker"].fix and "[cuda]" in found["ONNX Runtime"].fix
    assert all(result.fix for result in found.values() if result.status in ("warning", "problem"))


@pytest.mark.parametrize(
    ("cuda", "is_available", "status", "words"),
    [(None, False, "problem", "CPU alone"), ("13.0", False, "problem", "can't use"), ("13.0", True, "ok", "CUDA 13.0")],
)
def test_a_gpu_needs_a_pytorch_that_can_use_it(monkeypatch, cuda, is_available, status, words):
    pretend_gpus(monkeypatch, L4)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: is_available)
    found = check_results()["PyTorch"]
    assert found.status == status and words in found.found


def test_a_docker_daemon_that_is_down(docker):
    docker.write_text("#!/bin/sh\nexit 1\n")
    assert "can't be reached" in check_results()["Docker"].found


def test_a_small_dev_shm_is_named_with_the_size_needed(demo_repository, monkeypatch):
    def leave_free(megabytes):
        monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=megabytes * 2**20))

    demo = read_manifest(demo_repository, "sd")
    large = SimpleNamespace(architecture=demo.architecture, limits=Limits(1536, 1536, 4))
    leave_free(64)
    assert "--shm-size=1g" in check_shared_memory([demo]).fix
    with pytest.raises(SdtritonError, match=r"has 64 MB free, and the server needs at least \d+ MB.*--shm-size=1g"):
        check_shared_memory([large])
    leave_free(4)
    with pytest.raises(SdtritonError, match="/dev/shm has 4 MB free"):
        TritonServer(demo_repository)
    leave_free(1024)
    assert check_shared_memory([large]) is None
