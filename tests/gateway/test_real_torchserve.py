"""Holds a real TorchServe to the answers that the other tests expect of the gateway. It needs Java, and pip."""

import json
import os
import site
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest
import requests

from benchmarks.environments import install
from benchmarks.peers import torchserve
from benchmarks.peers.servers import end_with_children
from support.load import wait_until
from support.programs import need
from support.torchserve import (
    CURL_WAYS,
    HANDLER_RAISED,
    HEALTHY,
    NOT_FOUND,
    PING_METHODS,
    PNG,
    QUEUE_IS_FULL,
    WAYS_TO_SEND,
    call,
    curl,
    failure_of,
    message_of,
)

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("torchserve")]

# It returns the photo that it was sent.
ECHO = """
import base64, os, time
from ts.utils.util import PredictionException

def handle(rows, context):
    if rows is None:
        return None
    photo = rows[0].get("data") or rows[0].get("body")
    if isinstance(photo, dict):
        photo = photo["data"]
    if isinstance(photo, str):
        photo = base64.b64decode(photo)
    if photo == b"reject":
        raise PredictionException("not this one", 400)
    while photo == b"wait" and not os.path.exists(os.environ["GO_ON"]):
        time.sleep(0.05)
    if not photo:
        raise ValueError("no photo")
    return [photo]
"""


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    need("java", "curl")
    folder = tmp_path_factory.mktemp("ts")
    programs = install("TorchServe", torchserve.PACKAGES, folder)
    # Its workers import torch, which they borrow from this environment.
    its_packages = folder / sysconfig.get_path("purelib", vars={"base": programs.parent})
    (its_packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    (folder / "echo").mkdir()
    (folder / "echo/handler.py").write_text(ECHO)
    one_worker = {"minWorkers": 1, "maxWorkers": 1}
    torchserve.add_model(folder, "sd", folder / "echo/handler.py", one_worker)
    command, url = torchserve.configure(folder, {"job_queue_size": 1})
    environment = {"PATH": f"{programs}:{os.environ['PATH']}", "GO_ON": str(folder / "go-on")}
    environment |= dict.fromkeys(("TMPDIR", "TEMP"), str(folder))

    def key_once_ready():
        with suppress(OSError, ValueError):
            key = json.loads((folder / "key_file.json").read_text())["inference"]["key"]
            return call(f"{url}/predictions/sd", key=key, data=PNG).ok and key

    with (folder / "log").open("w") as log:
        process = psutil.Popen(command, cwd=folder, env=os.environ | environment, stdout=log, stderr=log)
    try:
        key = wait_until(key_once_ready)
        yield SimpleNamespace(
            url=url, key=key, folder=folder, call=lambda path, **more: call(url + path, key=key, **more)
        )
    finally:
        end_with_children(process)


@pytest.mark.parametrize("way", WAYS_TO_SEND)
def test_each_way_to_send_a_photo(real, way):
    assert real.call("/predictions/sd", **WAYS_TO_SEND[way]()).content == PNG


@pytest.mark.parametrize("flags", CURL_WAYS)
def test_curl(real, flags, tmp_path):
    assert curl(f"{real.url}/predictions/sd", flags, tmp_path, "-H", f"Authorization: Bearer {real.key}") == PNG


def test_names_and_versions(real):
    assert real.call("/predictions/sd/1.0", data=PNG).content == PNG
    for path, (error_type, words) in NOT_FOUND.items():
        response = real.call(path, data=PNG)
        assert failure_of(response) == (404, error_type) and message_of(response, 404).startswith(words)


def test_ping(real):
    for method in PING_METHODS:
        response = real.call("/ping", method=method)
        assert (response.status_code, response.json()) == (200, HEALTHY)


def test_a_handler_that_rejects_a_request(real):
    assert message_of(real.call("/predictions/sd", data=b"reject")) == "not this one"


def test_a_full_queue(real):
    with ThreadPoolExecutor() as pool:
        answers = [pool.submit(real.call, "/predictions/sd", data=b"wait") for _ in range(3)]
        try:
            first = wait_until(lambda: next((each for each in answers if each.done()), None))
        finally:
            (real.folder / "go-on").touch()
    assert failure_of(first.result()) == QUEUE_IS_FULL


def test_the_differences_that_the_guide_lists(real):
    for path in ("/ping", "/predictions/sd"):
        assert failure_of(call(real.url + path, key="wrong")) == (400, "InvalidKeyException")
    assert failure_of(real.call("/predictions/sd")) == HANDLER_RAISED
    assert failure_of(real.call("/predictions/sd", data=b"reject")) == (400, "InternalServerException")
    assert "content-type" not in real.call("/predictions/sd", data=PNG).headers
    for method in ("GET", "DELETE"):
        assert real.call("/predictions/sd", method=method, data=PNG).content == PNG
    for path in ("/invocations", "/models/sd/invoke", "/sd/predict", "/predictions/sd/1.0/more"):
        assert real.call(path, data=PNG).content == PNG
    with requests.Session() as session:
        session.trust_env = False
        assert session.post(f"{real.url}/predictions/sd", data=bytes(6_600_000)).status_code == 413
