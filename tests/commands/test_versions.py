"""Versions in a running server, and pipelines that share their graphs."""

import json
import os
import shutil
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch

from sdtriton.client import Client, PipelineNotFoundError
from sdtriton.export.demo import MODEL_FOLDER
from sdtriton.model_repository.history import read_history
from support import engines
from support.commands import error_of, is_gone, ops, serving
from support.load import load_of, open_url, wait_until
from support.oracle import Oracle
from support.pictures import TOLERANCE, difference
from support.versions import export_like

REQUEST = {"prompt": "a red circle on a blue background", "seed": 1, "steps": 3, "width": 32, "height": 32}
GRAPHS = ("text_encoder", "unet", "unet_cached", "vae_decoder", "vae_encoder")


@pytest.fixture
def repository(demo_repository, tmp_path):
    return shutil.copytree(demo_repository, tmp_path / "models")


def fine_tune(folder):
    """The demo model with another text encoder."""
    path = shutil.copytree(MODEL_FOLDER, folder) / "text_encoder/model.safetensors"
    weights = {name: 0.5 * tensor for name, tensor in safetensors.torch.load_file(path).items()}
    safetensors.torch.save_file(weights, path, {"format": "pt"})
    return folder


def versions_of(server):
    with Client(server.url("grpc")) as client:
        return {name: pipeline["version"] for name, pipeline in client.status()["pipelines"].items()}


def test_graphs_are_held_once_and_a_reload_and_a_rollback_lose_no_request(repository, oracle, tmp_path):
    def keep_drawing(protocol, name):
        drawn = []
        with Client(server.url(protocol), name, retries=0) as client:
            while not done.is_set():
                sent_at = time.monotonic()
                drawn.append((sent_at, client.generate(**REQUEST), time.monotonic()))
        return drawn

    def deploy(*words, run=ops):
        """Returns the times at which the command started and returned."""
        start = time.monotonic()
        run("deploy", *words, "--repository", repository)
        return start, time.monotonic()

    export_like(repository, repository, name="twin")
    tuned, done = fine_tune(tmp_path / "tuned"), threading.Event()
    expected = {1: oracle.draw(**REQUEST), 2: Oracle(tuned).draw(**REQUEST)}
    assert difference(*expected.values()) > 2 * TOLERANCE
    shared = [[f"sd_{graph}", f"twin_{graph}"] for graph in GRAPHS]
    with (
        serving(repository, "--max-wait", 600, env=engines.wrapped_by(engines.counted)) as server,
        Client(server.url("grpc"), retries=0) as client,
        ThreadPoolExecutor(4) as pool,
    ):
        assert engines.engines_in_memory(server) == shared
        exporting = ops("export", "--model", tuned, "--keep-versions", 3, "--repository", repository)
        assert "This is version 2 of sd" in exporting.stderr and read_history(repository, "sd").versions_kept == 3
        callers = [pool.submit(keep_drawing, protocol, "sd") for protocol in ("http", "grpc", "grpc")]
        bystander = pool.submit(keep_drawing, "grpc", "twin")
        try:
            reload_started, reloaded = deploy("reload")
            assert len(engines.engines_in_memory(server)) == len(GRAPHS) + 1
            assert "version     2" in ops("status", "--url", server.url("grpc")).stdout
            rollback_started, rolled_back = deploy("rollback")
            time.sleep(1)
        finally:
            done.set()
        drawn = [each for caller in callers for each in caller.result()]
        for _, result, _ in drawn + bystander.result():
            assert difference(result.image, expected[result.info["version"]]) <= TOLERANCE
        assert {result.info["version"] for _, result, _ in bystander.result()} == {1}
        for start, end, version in ((0, reload_started, 1), (reloaded, rollback_started, 2), (rolled_back, 1e99, 1)):
            seen = {result.info["version"] for sent, result, answered in drawn if start < sent and answered < end}
            assert seen == {version} or (not start and not seen)
        assert engines.engines_in_memory(server) == shared

        # The one that opened the engines goes, and the other still draws with them.
        deploy("remove", "--name", "sd")
        with pytest.raises(PipelineNotFoundError, match="it has: twin"):
            client.generate("")
        with Client(server.url("grpc"), "twin") as twin:
            assert difference(twin.generate(**REQUEST).image, expected[1]) <= TOLERANCE
            assert load_of(twin, "twin")["restarts"] == 0
        assert engines.engines_in_memory(server) == shared and not list(repository.rglob("sd*"))


@pytest.mark.slow
def test_after_a_crash_it_serves_the_same_versions(demo_repository, repository, oracle, tmp_path):
    def export(**settings):
        return export_like(demo_repository, repository, **settings)

    def check_version_1(server):
        with Client(server.url("grpc")) as client:
            result = client.generate(**REQUEST)
        assert difference(result.image, oracle.draw(**REQUEST)) <= TOLERANCE
        assert result.info["version"] == 1 and versions_of(server) == {"sd": 1}

    options = {"env": {**os.environ, "XDG_CACHE_HOME": str(tmp_path / "cache")}, "stderr": subprocess.PIPE}
    with serving(repository, **options) as server:
        assert any("Loading and warming sd, version 1" in line for line in server.process.stderr)
        export(guidance_scale=2)
        export(guidance_scale=3)
        export(guidance_scale=4, files={"sd_prepare/1/tokenizer.json": "{"})
        export(name="unseen")
        assert "The old one still serves" in error_of("deploy", "reload", "--name", "sd", "--repository", repository)
        server.stub_of("_workers-cpu").kill()
        assert any('"Ready again. Serving sd, version 1"' in line for line in server.process.stderr)
        check_version_1(server)
        processes = server.descendants()
        server.process.kill()
        wait_until(lambda: all(map(is_gone, processes)))

    with serving(repository, **options) as server:
        assert any("did not stop cleanly" in line for line in server.process.stderr)
        check_version_1(server)
        with open_url(f"{server.gateway}/v1/models") as response:
            assert '"version": 1' in json.dumps(json.load(response))
        # Not to version 3, which nobody has seen served.
        result = ops("deploy", "rollback", "--repository", repository)
        assert "sd is now version 1" in result.stdout and "already serving sd, version 1" in result.stderr
    assert not list((tmp_path / "cache").rglob("*.json"))
