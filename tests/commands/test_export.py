"""`ops export`, as a user runs it."""

import json
import os
import resource
import shutil
import signal
import subprocess
from contextlib import contextmanager

import onnx
import pytest
import safetensors.torch

from sdtriton.client import Client
from sdtriton.export.demo import MODEL_FOLDER
from support.commands import OPS, error_of, ops, serving
from support.pictures import TOLERANCE, difference
from support.tiny import SCHEDULER_CONFIG


@pytest.fixture
def repository(demo_repository, tmp_path):
    return shutil.copytree(demo_repository, tmp_path / "models")


@pytest.fixture
def model(tmp_path):
    return shutil.copytree(MODEL_FOLDER, tmp_path / "model")


def contents(repository):
    files = (
        path
        for path in repository.rglob("*")
        if path.is_file() and not path.relative_to(repository).parts[0].startswith(".")
    )
    return {path.relative_to(repository): path.read_bytes() for path in files}


def manifest_of(repository, name="sd"):
    return json.loads((repository / name / "manifest.json").read_text())


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def scale_text_encoder(model, factor):
    path = model / "text_encoder/model.safetensors"
    weights = {name: factor * tensor for name, tensor in safetensors.torch.load_file(path).items()}
    safetensors.torch.save_file(weights, path, {"format": "pt"})


@contextmanager
def export_under_way(model, repository):
    """An export that has written its first graph."""
    command = [OPS, "export", "--model", model, "--repository", repository]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("unet: loading" in line for line in process.stderr)
            yield process
        finally:
            process.kill()


def test_what_is_written(demo_repository):
    manifest = manifest_of(demo_repository)
    assert (manifest["format_version"], manifest["source"], manifest["target"]) == (2, "demo", "cpu")
    for graph, record in manifest["graphs"].items():
        assert record["error"] < 1e-4
        # Weights lie beside the graph, so one past 2 GB is no different.
        assert sorted(record["files"]) == ["model.onnx", "model.onnx.data"]
        onnx.checker.check_model(demo_repository / f"sd_{graph}/1/model.onnx/model.onnx")
    for path, content in contents(demo_repository).items():
        assert not any(str(folder).encode() in content for folder in (demo_repository, MODEL_FOLDER.parents[1])), path


def test_a_dry_run_needs_no_weights_and_no_gpu_and_writes_nothing(model, tmp_path):
    for weights in model.glob("*/*.safetensors"):
        weights.unlink()
    (tmp_path / "here").mkdir()
    plan = json.loads(
        ops("export", "--model", model, "--dry-run", "--json", "--gpu-memory", 6, cwd=tmp_path / "here").stdout
    )
    assert (plan["fits"], plan["max_size"], plan["max_batch"]) == (True, "128x128", 4)
    assert 0 < plan["disk_bytes"] < plan["gpu_memory_bytes"] < 6e9 and plan["host_memory_bytes"] > 0
    assert plan["graphs"]["unet"] == {"engine": "tensorrt", "precision": "fp16"}
    assert not list((tmp_path / "here").iterdir())


@pytest.mark.slow
def test_only_what_changed_or_is_damaged_is_built_again(repository, model, oracle):
    scale_text_encoder(model, 0.5)
    (model / "scheduler/scheduler_config.json").write_text(json.dumps(SCHEDULER_CONFIG))
    flags = ("--repository", repository, "--max-size", "96x200", "--max-batch", 1)
    progress = ops("export", "--model", model, "--name", "other-2", *flags).stderr
    assert "text_encoder: done" in progress and progress.count("up to date") == 4
    assert manifest_of(repository, "other-2")["scheduler_config"] == SCHEDULER_CONFIG

    weights = repository / "sd_text_encoder/1/model.onnx/model.onnx.data"
    weights.write_bytes(bytes(weights.stat().st_size))
    progress = ops("export", "--model", "demo", "--repository", repository).stderr
    assert "text_encoder: done" in progress and progress.count("up to date") == 4

    with (
        serving(repository) as server,
        Client(server.url("http")) as sd,
        Client(server.url("http"), "other-2") as other,
    ):
        expected = oracle.draw("a red circle", seed=1, steps=4)
        assert difference(sd.generate("a red circle", seed=1, steps=4).image, expected) <= TOLERANCE
        assert difference(other.generate("a red circle", seed=1, steps=4).image, expected) > TOLERANCE
        assert other.generate("", width=200, height=96, steps=1).image.size == (200, 96)


def test_an_interrupted_export_leaves_the_repository_as_it_was(repository, tiny_model):
    before = contents(repository)
    with export_under_way(tiny_model, repository) as process:
        process.send_signal(signal.SIGINT)
        assert process.wait() == 1
        assert process.stderr.read().strip().endswith("Error: Interrupted")
    assert contents(repository) == before
    assert not (repository / ".staging").exists()
    assert [path.name for path in repository.glob(".finished/sd/*")] == ["graph-text_encoder"]


@pytest.mark.slow
def test_a_killed_export_leaves_the_repository_working(repository, tiny_model):
    before = contents(repository)
    with export_under_way(tiny_model, repository) as process:
        process.send_signal(signal.SIGSTOP)
        assert "An export is writing" in error_of("export", "--model", "demo", "--repository", repository)
    assert contents(repository) == before
    with serving(repository) as server, Client(server.url("http")) as client:
        assert client.generate("", steps=1).image.size == (64, 64)
    progress = ops("export", "--model", tiny_model, "--repository", repository).stderr
    assert "text_encoder: up to date" in progress and "unet: done" in progress
    assert not (repository / ".finished").exists()


@pytest.mark.slow
def test_a_full_disk_leaves_the_repository_as_it_was(repository, model):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    scale_text_encoder(model, 0.5)
    before = contents(repository)
    message = error_of("export", "--model", model, "--repository", repository, preexec_fn=limit_file_size)
    assert "free space" in message
    assert contents(repository) == before
    assert not (repository / ".staging").exists()


@pytest.mark.slow
def test_damaged_weights_leave_the_repository_as_it_was(repository, model):
    scale_text_encoder(model, float("nan"))
    before = contents(repository)
    assert "weights are damaged" in error_of("export", "--model", model, "--repository", repository)
    assert contents(repository) == before


def test_a_hugging_face_id(repository, tmp_path):
    cached, commit = tmp_path / "hub/models--someone--shapes", "0" * 40
    shutil.copytree(MODEL_FOLDER, cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    offline = {"env": {**os.environ, "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}}
    assert (
        ops("export", "--model", "someone/shapes", "--repository", repository, **offline).stderr.count("to date") == 5
    )
    assert manifest_of(repository)["source"] == "someone/shapes"
    assert "could not be downloaded" in error_of("export", "--model", "someone/absent", cwd=tmp_path, **offline)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (shutil.rmtree, "There is no folder"),
        (lambda model: (model / "model_index.json").unlink(), "model_index.json is missing"),
        (lambda model: edit_json(model / "model_index.json", _class_name="FluxFillPipeline"), "it is a FluxFill"),
        (lambda model: edit_json(model / "unet/config.json", in_channels=5), "takes 5 channels"),
        (lambda model: next(model.glob("vae/*.safetensors")).unlink(), "no .safetensors weights in vae/"),
    ],
)
def test_a_wrong_model_is_named(model, tmp_path, damage, words):
    damage(model)
    assert words in error_of("export", "--model", model, cwd=tmp_path)
    assert not (tmp_path / "models").exists()


@pytest.mark.parametrize("flag", ["--name=My_Model", "--max-size=0x5", "--max-batch=0", "--target=tpu"])
def test_a_wrong_flag_is_named(flag, tmp_path):
    assert flag.partition("=")[0] in error_of("export", "--model", "demo", flag, status=2, cwd=tmp_path)
