"""A server under load, and ways to watch it."""

import json
import shutil
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

STEP_SECONDS = 0.05
MAX_WAIT = 6
# The real UNet, held to the pace of a device that does one picture at a time. It leaves the cores to other tests.
_PACED_UNET = f"""
    def initialize(self, args):
        import os, threading, time

        super().initialize(args)
        run, device = self._engine.run, threading.Lock()

        def paced(inputs, wanted):
            with device:
                while os.path.exists("stalled"):
                    time.sleep(0.01)
                until = time.monotonic() + {STEP_SECONDS} * len(inputs["sample"]) / 2
                output = run(inputs, wanted)
                time.sleep(max(0, until - time.monotonic()))
                return output

        self._engine.run = paced
"""
# With this scheduler a step is one call.
SMALL = {"width": 32, "height": 32, "scheduler": "euler"}


def altered_copy(repository, folder, **additions):
    """Each keyword names a model, and holds code for the end of its class."""
    copy = shutil.copytree(repository, folder / "models")
    for part, code in additions.items():
        with (copy / f"sd_{part}/1/model.py").open("a") as model:
            model.write(code)
    return copy


def paced_copy(repository, folder):
    return altered_copy(repository, folder, unet=_PACED_UNET)


@contextmanager
def stalled(server):
    """Holds a paced UNet still, so that a test has all the time that it needs."""
    flag = Path(server.triton().cwd(), "stalled")
    flag.touch()
    try:
        yield
    finally:
        flag.unlink(missing_ok=True)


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
