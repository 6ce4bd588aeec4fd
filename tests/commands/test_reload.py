import json
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from sdtriton.client import Client, InvalidRequestError, PipelineNotFoundError, UnavailableError
from support import engines
from support.commands import error_of, ops, serving
from support.load import SMALL, is_ready, load_of, start_job, wait_until
from support.pictures import TOLERANCE, difference

PROMPT = "a red circle on a blue background"


def test_reload_and_unload_lose_no_request(demo_repository, oracle, tmp_path):
    def keep_drawing(protocol):
        pictures = []
        with Client(server.url(protocol), retries=0) as client:
            while not reloaded.is_set():
                pictures.append(client.generate(PROMPT, seed=1, steps=3).image)
                assert is_ready(server)
        return pictures

    def deploy(*words, run=ops):
        return run("deploy", *words, "--repository", repository)

    repository, reloaded = shutil.copytree(demo_repository, tmp_path / "models"), threading.Event()
    with (
        serving(repository, env=engines.wrapped_by(engines.paced)) as server,
        Client(server.url("grpc"), retries=0) as client,
        ThreadPoolExecutor(4) as pool,
    ):
        processes = len(server.descendants())
        assert "Nothing has changed" in deploy("reload").stderr
        assert "no pipeline named other; it has: sd" in deploy("reload", "--name", "other", run=error_of)

        ops("export", "--model", "demo", "--target", "cpu", "--max-size", "256x256", "--repository", repository)
        callers = [pool.submit(keep_drawing, protocol) for protocol in ("http", "grpc")]
        try:
            for model, file in (
                ("denoise", "sd_unet/1/model.onnx/model.onnx"),
                ("prepare", "sd_prepare/1/tokenizer.json"),
            ):
                path = repository / file
                sound = path.rename(tmp_path / "sound")
                path.write_bytes(bytes(sound.stat().st_size))
                message = deploy("reload", run=error_of)
                assert re.search(rf"sd_{model}_\d failed with .*\nThe old one still serves", message)
                sound.replace(path)
            with pytest.raises(InvalidRequestError, match="128x128"):
                client.generate("", width=200, height=200)
            assert "Serving the new sd" in deploy("reload").stderr
        finally:
            reloaded.set()
        expected = oracle.draw(PROMPT, seed=1, steps=3)
        for caller in callers:
            assert caller.result() and all(difference(each, expected) <= TOLERANCE for each in caller.result())
        assert client.generate("", width=200, height=200, steps=1).image.size == (200, 200)
        assert client.status()["pipelines"]["sd"]["max_size"] == [256, 256]
        assert len(server.descendants()) == processes and load_of(client)["restarts"] == 0

        accepted = start_job(pool, client, "accepted", 100)
        unloading = pool.submit(deploy, "unload")
        wait_until(lambda: load_of(client)["closed"])
        with pytest.raises(UnavailableError, match="being unloaded"):
            client.generate("")
        assert "Unloaded sd" in unloading.result().stderr and accepted.result().image.size == (32, 32)
        with pytest.raises(PipelineNotFoundError, match="it has: none"):
            client.generate("")
        assert "it has: none" in deploy("unload", run=error_of)
        assert "Nothing has changed" in deploy("reload").stderr
        assert json.loads(ops("status", "--json", "--url", server.url("http")).stdout)["pipelines"] == {}

        deploy("reload", "--name", "sd")
        assert client.generate("", steps=2, job_id="again", **SMALL) and client.progress("again")["state"] == "done"


def test_with_no_server(demo_repository, tmp_path):
    repository = shutil.copytree(demo_repository, tmp_path / "models")
    for action in ("reload", "unload"):
        assert "No `ops serve`" in error_of("deploy", action, "--repository", repository)
