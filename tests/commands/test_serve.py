import os
import shlex
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

import psutil
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException

from support import engines
from support.commands import FREE_PORTS, error_of, is_gone, ops, serving
from support.engines import graph_calls
from support.stock import post


def test_it_listens_on_loopback_only(server):
    processes = [psutil.Process(server.process.pid), *server.descendants()]
    listeners = [c.laddr for p in processes for c in p.net_connections() if c.status == "LISTEN"]
    assert len(listeners) == 4
    assert {address.ip.removeprefix("::ffff:") for address in listeners} == {"127.0.0.1"}


def test_the_query_that_it_prints_works(server, tmp_path):
    command = shlex.split(server.banner.partition("Try: ops ")[2])
    ops(*command, cwd=tmp_path)
    assert len(list(tmp_path.glob("*.png"))) == 1


def test_only_the_worker_works_while_a_picture_is_denoised(server, client):
    def seconds_worked():
        return {part: sum(stub.cpu_times()[:2]) for part, stub in stubs.items()}

    stubs = {model: server.stub_of(model) for model in ("_workers-cpu", "sd_prepare", "sd_finish")}
    before = seconds_worked()
    client.generate("a circle", steps=500, scheduler="heun", width=128, height=128)
    worked = {part: seconds - before[part] for part, seconds in seconds_worked().items()}
    assert worked.pop("_workers-cpu") > 10 * sum(worked.values())


@pytest.mark.parametrize(("ending", "status"), [("ctrl-c", 0), ("kill", -signal.SIGKILL)])
def test_nothing_is_left_behind(demo_repository, ending, status):
    with serving(demo_repository, stderr=subprocess.PIPE) as server:
        processes = server.descendants()
        run_folder = Path(processes[0].cwd())
        assert list(Path("/dev/shm").glob(f"{run_folder.name}*"))
        server.process.send_signal({"ctrl-c": signal.SIGINT, "kill": signal.SIGKILL}[ending])
        assert server.process.wait(60) == status
        assert "died" not in server.process.stderr.read()
    # Only when `ops` is killed outright does the cleaning outlast it.
    deadline = time.monotonic() + (60 if ending == "kill" else 0)
    while not all(map(is_gone, processes)) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert all(map(is_gone, processes))
    assert not list(Path("/dev/shm").glob(f"{run_folder.name}*"))
    assert not run_folder.exists()


@pytest.mark.slow
def test_every_graph_has_run_before_it_is_ready(demo_repository):
    with serving(demo_repository, env=engines.wrapped_by(engines.logged)) as server:
        for graph in ("text_encoder", "unet", "unet_cached", "vae_encoder", "vae_decoder"):
            assert len(graph_calls(server, f"sd_{graph}")) > 0, graph


def test_no_caller_can_have_triton_load_code(server):
    for module, label in ((tritonclient.http, "HTTP"), (tritonclient.grpc, "gRPC")):
        with module.InferenceServerClient(server.address(label)) as triton:
            for change in (triton.load_model, triton.unload_model):
                with pytest.raises(InferenceServerException, match="restricted"):
                    change("sd")
            with pytest.raises(InferenceServerException, match="restricted"):
                triton.register_system_shared_memory("mine", "/sdtriton-test-region", 8)
    words = {"key": "guess", "action": "unload", "model": "sd"}
    inputs = [{"name": name, "shape": [1], "datatype": "BYTES", "data": [word]} for name, word in words.items()]
    status, body = post(server, "_server", {"inputs": inputs})
    assert status == 400 and "private" in body["error"]


@pytest.mark.parametrize("seconds", ["0", "-1", "nan", "inf", "soon"])
def test_a_wrong_max_wait(seconds):
    assert "write seconds above 0" in error_of("serve", "--max-wait", seconds, status=2)


@pytest.mark.parametrize("flag", ["--grpc-port", "--api-port"])
def test_a_busy_port(demo_repository, flag):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        message = error_of("serve", "--repository", demo_repository, *FREE_PORTS, flag, port)
    assert f"Port {port}" in message and flag in message


def test_a_missing_or_empty_repository(tmp_path):
    assert "does not exist; run `ops export`" in error_of("serve", *FREE_PORTS, cwd=tmp_path)
    assert "holds no pipeline" in error_of("serve", "--repository", tmp_path, *FREE_PORTS)


def test_a_wrong_numpy(demo_repository, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import numpy; numpy.__version__ = '2.1.0'")
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    message = error_of("serve", "--repository", demo_repository, *FREE_PORTS, env=environment)
    assert "numpy 2.1.0" in message and "numpy<2" in message


def test_a_half_copied_repository(demo_repository, tmp_path):
    repository = shutil.copytree(demo_repository, tmp_path / "models")
    os.truncate(repository / "sd_unet/1/model.onnx/model.onnx.data", 1000)
    assert "model.onnx.data is missing or incomplete" in error_of("serve", "--repository", repository, *FREE_PORTS)


def test_a_graph_that_triton_cannot_load(demo_repository, tmp_path):
    repository = shutil.copytree(demo_repository, tmp_path / "models")
    graph = repository / "sd_unet/1/model.onnx/model.onnx"
    graph.write_bytes(b"x" * graph.stat().st_size)
    message = error_of("serve", "--repository", repository, *FREE_PORTS)
    assert "Triton could not start" in message and "sd_unet" in message
