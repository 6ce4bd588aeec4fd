"""An error's reason crosses real Triton and the gateway as a code, whatever words its message holds."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from sdtriton.client import Client, Reason, UnavailableError
from sdtriton.supervisor import control_socket
from support import engines
from support.commands import serving
from support.gateway import PROMPT, http
from support.load import SMALL, stalled, start_job, wait_until


def copy_under_name(repository, destination, name):
    """Copies the pipeline `sd` under another name, which is much quicker than exporting it again."""
    for model in repository.glob("sd*"):
        shutil.copytree(model, destination / model.name.replace("sd", name, 1))
    for file in (*destination.rglob("*.pbtxt"), destination / name / "manifest.json"):
        file.write_text(re.sub(r'(name"?: ")sd(?=[_"])', rf"\1{name}", file.read_text()))


def test_a_pipeline_that_is_being_unloaded_is_no_connection_error(demo_repository, tmp_path):
    # gRPC's own errors about a host name hold "resol" too.
    name = "hi-resolution"
    copy_under_name(demo_repository, tmp_path, name)
    with (
        ThreadPoolExecutor() as pool,
        serving(tmp_path, env=engines.wrapped_by(engines.paced)) as server,
        Client(server.url("grpc"), name) as direct,
        stalled(server),
    ):
        # The unloading waits for this job.
        start_job(pool, direct, "admitted", 2)
        pool.submit(control_socket.send_command, tmp_path, "unload", name, print)
        wait_until(lambda: direct.load()["closed"])
        for url in (server.url("grpc"), server.url("http"), server.gateway):
            with Client(url, name, retries=0) as client, pytest.raises(UnavailableError, match=name) as raised:
                client.generate("")
            assert raised.value.reason is Reason.UNLOADED, url


def test_a_rejection_on_tritons_routes_ends_in_its_code(paced):
    with http(paced) as api, Client(paced.url("grpc")) as direct, ThreadPoolExecutor() as pool:
        start_job(pool, direct, "fills-the-queue", 200)
        request = {"prompt": PROMPT, "steps": 20, "priority": 9, **SMALL}
        responses = [
            api.post(f"{url}/v2/models/sd/generate", json=request) for url in (paced.url("http"), paced.gateway)
        ]
        direct.cancel("fills-the-queue")
    for response in responses:
        assert response.status_code == 503
        ending = re.search(r"retry after (\d+) s \[reason=overloaded retry_after=\1\]$", response.json()["error"])
        assert ending and ending[1] == response.headers["Retry-After"], response.text
