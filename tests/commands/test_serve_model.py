"""`ops serve --model M`."""

import shutil
import signal
import socket
import subprocess

import pytest
from safetensors.torch import load_file, save_file

from sdtriton.client import Client, SdtritonError
from sdtriton.export.demo import MODEL_FOLDER
from sdtriton.export.demo.reading import see
from sdtriton.export.targets import cuda
from sdtriton.hardware.errors import HardwareError
from sdtriton.ops.options import on_demand
from sdtriton.ops.options.on_demand import ensure_exported
from sdtriton.supervisor import placement
from support.commands import FREE_PORTS, OPS, error_of, serving


@pytest.fixture
def commands(monkeypatch, demo_repository):
    """Records the `ops` commands that would be run. An export leaves the demo pipeline, labelled as the named model."""
    run = []

    def run_ops(arguments):
        run.append(arguments)
        if arguments[0] == "export":
            repository = arguments[arguments.index("--repository") + 1]
            shutil.copytree(demo_repository, repository, dirs_exist_ok=True)
            label = arguments[2].rpartition("/")[2]
            text = (demo_repository / "sd/manifest.json").read_text()
            with open(f"{repository}/sd/manifest.json", "w") as manifest:
                manifest.write(text.replace('"source": "demo"', f'"source": "{label}"'))

    monkeypatch.setattr(on_demand, "_run_ops", run_ops)
    return run


@pytest.mark.slow
def test_from_nothing_to_a_picture_and_then_with_no_export(tmp_path):
    repository, manifest = tmp_path / "my models", tmp_path / "my models/shapes/manifest.json"
    flags = ("--model", "demo", "--name", "shapes", "--engine", "onnxruntime", "--max-size", "96x96")
    with serving(repository, *flags) as server, Client(server.url("grpc"), "shapes") as client:
        assert server.banner.startswith("Ready.") and "--name shapes" in server.banner
        assert see(client.generate("a red square on a blue background", seed=1).image) == ("red", "square", "blue")
    written = manifest.stat().st_mtime_ns
    assert ensure_exported("demo", repository, {}) == "shapes"
    assert manifest.stat().st_mtime_ns == written and not (repository / "sd").exists()


def test_what_would_stop_the_server_is_named_before_the_export(tmp_path):
    serve = ("serve", "--model", "demo", *FREE_PORTS)
    with socket.create_server(("127.0.0.1", 0)) as holder:
        for flag in ("--api-port", "--http-port"):
            assert flag in error_of(*serve, flag, holder.getsockname()[1], cwd=tmp_path)
    assert "SDTRITON_API_KEY" in error_of(*serve, "--host", "0.0.0.0", status=2, cwd=tmp_path)
    assert not list(tmp_path.iterdir())


def test_wrong_flags(tmp_path):
    assert "--engine is for exporting" in error_of("serve", "--engine", "onnxruntime", status=2, cwd=tmp_path)
    assert "empty" in error_of("serve", "--model", "", status=2, cwd=tmp_path)
    assert "There is no file x.safetensors" in error_of("serve", "--model", "x.safetensors", *FREE_PORTS, cwd=tmp_path)
    flags = ("--model", "demo", "--target", "cpu", "--engine", "tensorrt")
    assert "not tensorrt" in error_of("serve", *flags, *FREE_PORTS, status=2, cwd=tmp_path)


def test_stopping_it_stops_the_export(tmp_path):
    command = [OPS, "serve", "--model", "demo", *FREE_PORTS]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        assert any(line.startswith("Exporting demo") for line in process.stderr)
        process.send_signal(signal.SIGTERM)
        # The pipe ends only when both processes have.
        assert "Interrupted" in process.stderr.read()
    assert process.returncode == 1 and not list(tmp_path.glob("models/*/manifest.json"))


def test_another_model_is_never_replaced(demo_repository, commands):
    with pytest.raises(SdtritonError, match=r"another model as sd: demo\.\n.*--name.*`ops export --model some/model"):
        ensure_exported("some/model", demo_repository, {})
    assert not commands


def test_what_ops_export_made_is_served_but_not_exported_again(demo_repository, commands):
    assert ensure_exported("demo", demo_repository, {"--target": "auto", "--precision": "fp32"}) == "sd"
    with pytest.raises(SdtritonError, match="but not with --max-size 96x96"):
        ensure_exported("demo", demo_repository, {"--max-size": "96x96"})
    assert not commands


def test_a_pipeline_within_the_gpu_memory_is_kept(cuda_repository, commands):
    assert ensure_exported("demo", cuda_repository, {"--gpu-memory": "12.0"}) == "sd"
    with pytest.raises(SdtritonError, match=r"but not with --gpu-memory 0\.1"):
        ensure_exported("demo", cuda_repository, {"--gpu-memory": "0.1"})
    assert not commands


@pytest.mark.slow
def test_other_flags_export_its_own_pipeline_again_once(tmp_path, commands):
    for flags in ({}, {}, {"--max-size": "96x96"}, {"--max-size": "96x96"}, {}):
        ensure_exported("demo", tmp_path, flags)
    assert [command[7:] for command in commands] == [[], ["--max-size", "96x96"]]


def test_two_models_with_one_name_are_told_apart(tmp_path, commands):
    first, copy, retrained = (shutil.copytree(MODEL_FOLDER, tmp_path / run / "final") for run in "abc")
    weights = retrained / "unet/diffusion_pytorch_model.safetensors"
    save_file({name: tensor + 1 for name, tensor in load_file(weights).items()}, weights)
    for model in (first, copy):
        ensure_exported(str(model), tmp_path / "models", {})
    with pytest.raises(SdtritonError, match="another model as sd"):
        ensure_exported(str(retrained), tmp_path / "models", {})
    assert len(commands) == 1


@pytest.mark.parametrize(("has_gpu", "is_built"), [(True, False), (True, True), (False, False)])
def test_engines_are_built_where_a_gpu_lacks_them(cuda_repository, commands, monkeypatch, has_gpu, is_built):
    def place(*arguments, **options):
        if not is_built:
            raise HardwareError("not built yet")

    monkeypatch.setattr(placement, "place_on_target", place)
    if has_gpu:
        monkeypatch.setattr(cuda.TARGET, "require_builder", lambda *arguments: None)
    assert ensure_exported("demo", cuda_repository, {}) == "sd"
    assert [command[0] for command in commands] == ["build"] * (has_gpu and not is_built)
