"""A server under load, and ways to watch it."""

import json
import resource
import socket
import time
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

MAX_WAIT = 6
# With this scheduler a step is one call.
SMALL = {"width": 32, "height": 32, "scheduler": "euler"}


@contextmanager
def stalled(server):
    """Holds a paced UNet still, so that a test has all the time that it needs."""
    flag = Path(server.triton().cwd(), "stalled")
    flag.touch()
    try:
        yield
    finally:
        flag.unlink(missing_ok=True)


@contextmanager
def paused(process):
    process.suspend()
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            process.resume()


@contextmanager
def silent_connections(server, count):
    """So many on the gateway, and as many on Triton's HTTP port."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with ExitStack() as connections:
        for label in ("Page", "HTTP"):
            host, port = server.address(label).split(":")
            for _ in range(count):
                connections.enter_context(socket.create_connection((host, port)))
        yield


def allow_1024_files():
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))


def wait_until(condition, seconds=120):
    give_up_at = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < give_up_at, "it never came true"
        time.sleep(0.02)
    return result


def settled(read):
    """Counts are published a few times a second, so an earlier test's may still be on their way."""
    value = read()
    while True:
        time.sleep(1.5)
        before, value = value, read()
        if value == before:
            return value


def load_of(client, name="sd"):
    return client.status()["pipelines"][name]["load"]


def start_job(pool, client, job_id, steps, state="denoising", **settings):
    """Returns its future once the job has reached that state, or one of those."""
    job = pool.submit(client.generate, "a red circle", job_id=job_id, steps=steps, **{**SMALL, **settings})
    wait_until(lambda: job.done() or client.progress(job_id)["state"] in state)
    return job


def open_url(url, body=None):
    request = urllib.request.Request(url, body and json.dumps(body).encode())
    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)


def is_ready(server):
    try:
        with open_url(f"{server.url('http')}/v2/health/ready"):
            return True
    except OSError:
        return False


def metric(server, name, **labels):
    with open_url(f"http://{server.address('Metrics')}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    samples = [sample for family in families for sample in family.samples if sample.name == f"sdtriton_{name}"]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())
