"""1,000 stored jobs, while every part of the service is killed in turn."""

import base64
import io
import json
import os
import random
import signal
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress

import httpx2
import numpy as np
import psutil
import pytest
from PIL import Image

from sdtriton.client import Client
from sdtriton.gateway.store.store import Store, StoreLocation
from sdtriton.gateway.store.usage import today
from support import shared_store
from support.commands import is_gone, running
from support.gateway import EDITS, GENERATIONS
from support.jobs import ASYNC
from support.load import wait_until
from support.pictures import file_of, make_photo
from support.programs import free_ports

JOBS, KILLS_OF_EACH = 1000, 5
COLOURS = ("red", "green", "blue", "white")
PHOTOS = [file_of(make_photo(width, 64)) for width in (48, 64, 80)]


def inputs_of(number):
    """Every fourth job is an edit, whose photo the store must keep too."""
    inputs = {"prompt": f"a {COLOURS[number % 7 % 4]} circle on a black background", "seed": number, "steps": 20}
    return inputs | ({"init_image": PHOTOS[number % 3]} if number % 4 == 0 else {})


class Service:
    """An `ops serve` and some `ops gateway`s in front of it, which come back on the same ports."""

    def __init__(self, repository, gateways, variables, log):
        self.variables, self.log, self.parts = variables, log, {}
        grpc, *self.ports = free_ports(1 + gateways)
        self.triton = f"grpc://127.0.0.1:{grpc}"
        other_ports = ("--http-port", 0, "--metrics-port", 0, "--api-port", 0)
        # The server's own gateway gets a store of its own, so that only the others run jobs.
        self.commands = {"server": ("serve", "--repository", repository, "--grpc-port", grpc, *other_ports)}
        self.commands |= {port: ("gateway", "--url", self.triton, "--api-port", port) for port in self.ports}

    def start(self, *names):
        for name in names:
            stack, environment = ExitStack(), os.environ | ({} if name == "server" else self.variables)
            self.parts[name] = (
                stack,
                stack.enter_context(running(*self.commands[name], env=environment, stderr=self.log)),
            )

    def kill(self, *names):
        parents = [psutil.Process(self.parts[name][1].process.pid) for name in names]
        processes = parents + [child for parent in parents for child in parent.children(recursive=True)]
        # The launcher is left to clean up after Triton, which has already been killed.
        launchers = [each for each in processes if "launcher.py" in " ".join(each.cmdline()[:3])]
        for process in set(processes) - set(launchers):
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGKILL)
        wait_until(lambda: all(map(is_gone, processes)))
        for name in names:
            self.parts.pop(name)[0].close()

    def kill_worker(self):
        def find():
            with suppress(StopIteration, psutil.Error):
                return self.parts["server"][1].stub_of("_workers-cpu")

        wait_until(find).kill()

    def close(self):
        for stack, _ in self.parts.values():
            stack.close()

    def call(self, method, path, **options):
        """Tries any gateway until one answers, as a caller with a load balancer would."""

        def attempt():
            with suppress(httpx2.TransportError):
                response = self.http.request(method, f"http://127.0.0.1:{random.choice(self.ports)}{path}", **options)
                return response.status_code != 503 and response

        return wait_until(attempt, 300)

    def submit(self, number):
        fields, headers = inputs_of(number), {**ASYNC, "Idempotency-Key": f"job {number}"}
        if photo := fields.pop("init_image", None):
            return self.call("POST", EDITS, data=fields, files={"image": photo}, headers=headers).json()["job_id"]
        return self.call("POST", GENERATIONS, json=fields, headers=headers).json()["job_id"]

    def count(self, state):
        return len(self.call("GET", f"/v1/jobs?state={state}&limit=1000").json()["data"])


@contextmanager
def shared_backends(folder, monkeypatch):
    with shared_store.postgres() as postgres, shared_store.seaweedfs(folder) as variables:
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        urls = postgres.url(), f"s3://{shared_store.BUCKET}/soak"
        yield postgres, StoreLocation(folder, *urls), {"SDTRITON_DATABASE": urls[0], "SDTRITON_STORAGE": urls[1]}


def pixels_of(file):
    return np.asarray(Image.open(io.BytesIO(file))).astype(int)


@pytest.mark.parametrize("backends", ["sqlite", "postgresql"])
def test_every_job_gets_exactly_one_result_and_it_is_the_right_picture(
    backends, demo_repository, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with ExitStack() as stack:
        postgres, location, variables = (
            None,
            StoreLocation(tmp_path / "state"),
            {"SDTRITON_STATE": str(tmp_path / "state")},
        )
        if backends == "postgresql":
            postgres, location, variables = stack.enter_context(shared_backends(tmp_path, monkeypatch))
        store = stack.enter_context(Store(location))
        service = Service(
            demo_repository, 2 if postgres else 1, variables, stack.enter_context((tmp_path / "log").open("a"))
        )
        service.http = stack.enter_context(httpx2.Client(trust_env=False, timeout=60))
        stack.callback(service.close)
        service.start(*service.commands)

        chance, started_at, job_ids = random.Random(0), time.monotonic(), []
        faults = ["gateway", "worker", "everything"] * KILLS_OF_EACH
        chance.shuffle(faults)
        if postgres:
            faults.insert(len(faults) // 2, "database")
        for fault in faults:
            done = service.count("done")
            # So each fault comes right after a 202, and while jobs are running.
            wait_until(lambda: not job_ids or service.count("done") >= done + 10 or time.sleep(0.3), 300)  # noqa: B023
            job_ids += map(service.submit, range(len(job_ids), min(JOBS, len(job_ids) + 200)))
            assert service.count("unfinished")
            if fault == "worker":
                service.kill_worker()
            elif fault == "database":
                postgres.crash()
                time.sleep(20)
                postgres.start()
            else:
                names = list(service.commands) if fault == "everything" else [chance.choice(service.ports)]
                service.kill(*names)
                service.start(*names)
        wait_until(lambda: not service.count("unfinished") or time.sleep(1), 900)
        seconds = time.monotonic() - started_at

        jobs = store.jobs.page("default", (), None, 2 * JOBS)
        assert Counter(job.state for job in jobs) == {"done": JOBS} and {job.job_id for job in jobs} == set(job_ids)
        assert [service.submit(number) for number in range(0, JOBS, 50)] == job_ids[::50]
        assert (
            sum(amount.pictures for amount in store.usage.between(today().replace(year=2000), today()).values()) == JOBS
        )
        worst = 0
        with Client(service.triton) as client:
            for number, job_id in enumerate(job_ids):
                [picture] = service.call("GET", f"/v1/jobs/{job_id}/result").json()["data"]
                file = base64.b64decode(picture["b64_json"])
                assert service.call("GET", "/pictures/" + picture["url"].rpartition("/")[2]).content == file
                worst = max(worst, np.abs(pixels_of(file) - pixels_of(client.generate(**inputs_of(number)).data)).max())
        lines = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines() if line.startswith("{")]
        results = Counter(
            line["job_id"] for line in lines if line["event"] == "stored job" and line["outcome"] == "done"
        )
        print(f"\n{JOBS} jobs and {len(faults)} faults in {seconds:.0f} s; the worst pixel is off by {worst}")
        print(f"Jobs by their interruptions: {dict(Counter(job.interruptions for job in jobs))}")
        # A batch's size can change a pixel by one level.
        assert worst <= 1 and max(results.values()) == 1
