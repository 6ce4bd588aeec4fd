"""Holds a real TorchServe to the answers that the other tests expect of the gateway. It needs Java, and pip."""

import json
import os
import shutil
import site
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import requests
from PIL import ExifTags, Image

from benchmarks.environments import install
from benchmarks.peers import torchserve
from benchmarks.peers.servers import end_with_children
from sdtriton.export.demo import MODEL_FOLDER
from support.commands import serving
from support.load import wait_until
from support.pictures import make_photo, psnr
from support.programs import need, run
from support.torchserve import (
    CURL_WAYS,
    EXAMPLE,
    HANDLER_RAISED,
    HEALTHY,
    NOT_FOUND,
    PING_METHODS,
    PNG,
    QUEUE_IS_FULL,
    WAYS_TO_SEND,
    call,
    curl,
    export_example,
    failure_of,
    message_of,
)

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("torchserve")]

ONE_WORKER = {"minWorkers": 1, "maxWorkers": 1}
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
def programs(tmp_path_factory):
    need("java", "curl")
    programs = install("TorchServe", torchserve.PACKAGES, tmp_path_factory.mktemp("venvs"))
    # Its workers import torch and diffusers, which they borrow from this environment.
    its_packages = sysconfig.get_path("purelib", vars={"base": programs.parent})
    Path(its_packages, "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    return programs


@contextmanager
def running_torchserve(programs, folder, *flags):
    """Yields its URL. It may not be listening yet."""
    command, url = torchserve.configure(folder, {"job_queue_size": 1})
    environment = {"PATH": f"{programs}:{os.environ['PATH']}", "GO_ON": str(folder / "go-on")}
    environment |= dict.fromkeys(("TMPDIR", "TEMP"), str(folder))
    with (folder / "log").open("w") as log:
        process = psutil.Popen([*command, *flags], cwd=folder, env=os.environ | environment, stdout=log, stderr=log)
    try:
        yield url
    finally:
        end_with_children(process)


@pytest.fixture(scope="module")
def real(programs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("echo")
    (folder / "source").mkdir()
    (folder / "source/handler.py").write_text(ECHO)
    torchserve.add_model(folder, "sd", folder / "source/handler.py", ONE_WORKER)

    def key_once_ready():
        with suppress(OSError, ValueError):
            key = json.loads((folder / "key_file.json").read_text())["inference"]["key"]
            return call(f"{url}/predictions/sd", key=key, data=PNG).ok and key

    with running_torchserve(programs, folder) as url:
        key = wait_until(key_once_ready)
        yield SimpleNamespace(
            url=url, key=key, folder=folder, call=lambda path, **more: call(url + path, key=key, **more)
        )


def test_the_worked_examples_caller_gets_the_same_painting_from_both(programs, tmp_path):
    def paint(url):
        caller = (sys.executable, EXAMPLE / "caller.py", url, tmp_path / "photo.jpg", tmp_path / "painting.jpg")
        run(*caller, env=os.environ | {"no_proxy": "*"})
        rejected = call(f"{url}/predictions/painting", files={"data": PNG}, data={"frame": "gold"})
        assert message_of(rejected) == "frame must be white or black"
        with Image.open(tmp_path / "painting.jpg") as painting:
            assert (painting.format, painting.size) == ("JPEG", (344 + 32, 512 + 32))
            return painting.copy()

    def is_ready():
        with suppress(OSError):
            return call(f"{url}/predictions/painting", files={"data": PNG}, data={"frame": "gold"}).status_code == 400

    turned = Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    make_photo(1200, 800).save(tmp_path / "photo.jpg", exif=turned)
    archive = torchserve.add_model(tmp_path, "painting", EXAMPLE / "handler.py", ONE_WORKER)
    shutil.copytree(MODEL_FOLDER, archive / "model")
    with running_torchserve(programs, tmp_path, "--disable-token-auth") as url:
        wait_until(is_ready, 300)
        before = paint(url)
    export_example(tmp_path / "models")
    with serving(tmp_path / "models", "--max-wait", 600) as server:
        # JPEG can turn a difference of one level into several.
        assert psnr(paint(server.gateway), before) > 50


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
