"""Starts each server on loopback, and says how it is called."""

import json
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import click
import psutil

from sdtriton.client.fields import FIELDS, Values
from sdtriton.supervisor.ports import claim_ports

from ..environments import as_installed_here, install
from ..gateway.servers import running, serve_command
from . import torchserve
from .setups import Setup
from .traffic import Endpoint, Request, send_one

_SERVED = Path(__file__).parent / "served"
_PACKAGES = {"TorchServe": torchserve.PACKAGES, "BentoML": ["bentoml==1.4.40"]}
_START_SECONDS = 900


@contextmanager
def running_sdtriton(repository: Path, max_wait: float) -> Iterator[Endpoint]:
    def encode(values: Values) -> bytes:
        inputs = [{"name": k, "shape": [1, 1], "datatype": FIELDS[k].datatype, "data": [v]} for k, v in values.items()]
        return json.dumps({"inputs": inputs}).encode()

    def decode(body: bytes) -> tuple[str, dict[str, Any]]:
        outputs = {output["name"]: output["data"][0] for output in json.loads(body)["outputs"]}
        return outputs["image"], json.loads(outputs["info"])

    with running(*serve_command(repository, 0), "--max-wait", max_wait) as server:
        yield Endpoint(f"{server.http}/v2/models/sd/infer", encode, decode)


@contextmanager
def running_peer(setup: Setup, model: Path, folder: Path, trial: Request) -> Iterator[Endpoint]:
    """Yields once every worker has had a chance at `trial`."""
    libraries = as_installed_here("torch", "diffusers", "transformers", "accelerate", "numpy", "pillow")
    programs = install(setup.server, [*libraries, *_PACKAGES[setup.server]], folder)
    log = folder / f"{'-'.join(map(str, setup[:4])).lower()}.log"
    with tempfile.TemporaryDirectory(prefix="sdtriton-peer-") as scratch, log.open("w") as log_file:
        environment = {
            **os.environ,
            "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
            # TorchServe keeps its pid file and its sockets there.
            "TMPDIR": scratch,
            "TEMP": scratch,
            "BENTOML_HOME": scratch,
            "BENTOML_DO_NOT_TRACK": "True",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "PEER_MODEL": str(model.resolve()),
            **{f"PEER_{key.upper()}": str(getattr(setup, key)) for key in ("workers", "threads", "batch", "timeout")},
            **({"OMP_NUM_THREADS": str(setup.threads)} if setup.threads else {}),
        }
        command, endpoint = (_torchserve if setup.server == "TorchServe" else _bentoml)(setup, Path(scratch))
        process = psutil.Popen(
            command, cwd=scratch, env=environment, stdin=subprocess.DEVNULL, stdout=log_file, stderr=log_file
        )
        try:
            _wait_until_warm(process, endpoint, trial, log)
            yield endpoint
        finally:
            end_with_children(process)


def _torchserve(setup: Setup, scratch: Path) -> tuple[list[str], Endpoint]:
    config = {
        "minWorkers": setup.workers,
        "maxWorkers": setup.workers,
        "batchSize": setup.batch,
        "maxBatchDelay": max(1, setup.delay_ms),
        "responseTimeout": setup.timeout,
        "startupTimeout": _START_SECONDS,
    }
    torchserve.add_model(scratch, "sd", _SERVED / "torchserve_handler.py", config)
    properties = {"job_queue_size": 10000, "max_request_size": 10**8, "max_response_size": 10**8}
    command, url = torchserve.configure(scratch, properties)
    return [*command, "--disable-token-auth"], Endpoint(
        f"{url}/predictions/sd",
        lambda values: json.dumps(values).encode(),
        lambda body: (body.decode(), {}),
    )


def _bentoml(setup: Setup, scratch: Path) -> tuple[list[str], Endpoint]:
    shutil.copytree(_SERVED, scratch, dirs_exist_ok=True)
    port = claim_ports("127.0.0.1", {"http": 0})["http"]
    return ["bentoml", "serve", "bentoml_service:Service", "--host", "127.0.0.1", "--port", str(port)], Endpoint(
        f"http://127.0.0.1:{port}/redraw",
        lambda values: json.dumps({"requests": [values]}).encode(),
        lambda body: (json.loads(body)[0], {}),
        # A connection that is kept stays with one worker.
        keep_alive=setup.workers == 1,
    )


def _wait_until_warm(process: psutil.Popen, endpoint: Endpoint, trial: Request, log: Path) -> None:
    give_up_at = time.monotonic() + _START_SECONDS
    while not send_one(endpoint, trial).picture:
        if process.poll() is not None or time.monotonic() > give_up_at:
            raise click.ClickException(f"The peer did not start; see {log}")
        time.sleep(1)
    # One worker has answered. The others have loaded once the whole tree goes quiet.
    worked = -1.0
    while time.monotonic() < give_up_at:
        before, worked = worked, sum(_seconds_worked(child) for child in process.children(recursive=True))
        if 0 <= worked - before < 0.1:
            return
        time.sleep(1)


def _seconds_worked(process: psutil.Process) -> float:
    with suppress(psutil.Error):
        return sum(process.cpu_times()[:2])
    return 0


def end_with_children(process: psutil.Popen) -> None:
    family = [process]
    with suppress(psutil.Error):
        family += process.children(recursive=True)
    for member in family:
        with suppress(psutil.Error):
            member.kill()
    psutil.wait_procs(family, timeout=3)
