"""`make soak`: 10,000 mixed requests, a tenth bad and a tenth cancelled, amid silent connections.

Each process is paused once and killed once, and three hang. No valid request to the gateway may fail.
"""

import base64
import os
import random
import re
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from functools import partial
from statistics import median
from types import SimpleNamespace

import psutil

from sdtriton.client import Client, InvalidRequestError, SdtritonError, ServerConnectionError, UnavailableError
from sdtriton.export.demo.scenes import SCENES
from support.commands import serving
from support.gateway import GENERATIONS, http
from support.load import allow_1024_files, is_ready, load_of, paused, silent_connections, wait_until
from support.oracle import SCHEDULERS
from support.pictures import TOLERANCE, difference, file_of, make_mask, make_photo
from support.stock import open_base64

REQUESTS = int(os.environ.get("SOAK_REQUESTS", 10_000))
CALLERS = 16
KINDS_OF_PICTURE = 300
# A restart would hide a leak, so the faults come early, and memory is watched after the last.
SHARE_WITH_FAULTS = 0.3
PAUSE_SECONDS = 5
BAD = [
    {"steps": 0},
    {"width": 5000},
    {"scheduler": "none"},
    {"priority": 0},
    {"init_image": b"not a photo"},
    {"init_image": file_of(make_photo(64, 64))[:200]},
    {"mask_image": make_mask(64, 64)},
]
CLEAR = re.compile(r"^cancelled$|restarting|too busy|No answer from")


def make_order(chance, seed):
    size = [8 * chance.randint(3, 12) for _ in range(2)]
    order = {
        "prompt": chance.choice(SCENES).prompt,
        "seed": seed,
        "steps": chance.randint(4, 20),
        "scheduler": chance.choice(list(SCHEDULERS)),
        "guidance_scale": chance.choice([1, 5, 7.5]),
    }
    task = chance.choice(["text", "photo", "mask"])
    if task == "text":
        return {**order, "width": size[0], "height": size[1]}
    return {
        **order,
        "init_image": make_photo(*size),
        "strength": 0.75,
        "mask_image": make_mask(*size) if task == "mask" else None,
    }


class OpenAiCaller:
    """Calls the gateway's OpenAI routes, and answers as our client does."""

    def __init__(self, api):
        self.api = api

    def generate(self, **order):
        def as_text(photo):
            return base64.b64encode(photo if isinstance(photo, bytes) else file_of(photo)).decode()

        fields = {name: as_text(value) if value and "image" in name else value for name, value in order.items()}
        response = self.api.post(GENERATIONS, json={**fields, "response_format": "b64_json"})
        if response.status_code == 200:
            return SimpleNamespace(image=open_base64(response.json()["data"][0]["b64_json"]))
        message = response.json()["error"]["message"]
        raise InvalidRequestError(f"row 0: {message}") if response.status_code == 400 else UnavailableError(message)

    def cancel(self, job_id):
        self.api.post(f"/v1/jobs/{job_id}/cancel")


def test_soak(demo_repository, oracle):
    def send(number):
        chance = random.Random(number)
        client, kind = chance.choice(clients), chance.randrange(KINDS_OF_PICTURE)
        order, fate = {**orders[kind], "job_id": str(number), "priority": chance.choice([1, 5, 5, 9])}, number % 10
        if fate == 0:
            order = {"prompt": "", **chance.choice(BAD)}
        ended, may_outrun_cancel = threading.Event(), not faults_are_over.is_set()
        if fate == 1:
            # Long enough that the cancel finds it at any point on its way.
            order["steps"], order["scheduler"] = 500, "heun"
            cancellers.submit(cancel, client, str(number), chance.uniform(0, 0.3), ended)
        try:
            result = client.generate(**order)
        except InvalidRequestError as error:
            assert fate == 0 and "row 0: " in str(error)
            outcome = "bad, and told so"
        except (UnavailableError, ServerConnectionError) as error:
            failure = f"{number}: {error!r}"
            assert CLEAR.search(str(error)) and (fate == 1 or str(error) != "cancelled"), error
            outcome = (
                "cancelled"
                if str(error) == "cancelled"
                else "refused"
                if "busy" in str(error)
                else "lost on Triton's own ports"
            )
        else:
            if fate == 1:
                # A cancel waits while the process that takes it is paused, or has hung.
                assert may_outrun_cancel, number
                outcome = "ended before its cancel"
            else:
                assert fate > 1 and difference(result.image, pictures[kind]) <= TOLERANCE, number
                outcome = "its own right picture"
        finally:
            ended.set()
        if outcome == "lost on Triton's own ports":
            assert client in direct and not faults_are_over.is_set() and not is_pausing.is_set(), failure
            # A caller who came straight back would use up the requests on refusals, and on gRPC's reconnecting.
            time.sleep(1)
            wait_until(lambda: is_ready(server))
            time.sleep(1)
        with counting:
            outcomes[outcome] += 1

    def cancel(client, job_id, delay, ended):
        while not ended.wait(delay):
            with suppress(SdtritonError):
                client.cancel(job_id)
            delay = 0.05

    def restarts():
        with suppress(SdtritonError, KeyError):
            return load_of(clients[0])["restarts"]

    def memory():
        return (
            sum(each.memory_full_info().pss for each in [psutil.Process(server.process.pid), *server.descendants()])
            / 1e6
        )

    chance = random.Random(0)
    orders = [make_order(chance, seed) for seed in range(KINDS_OF_PICTURE)]
    pictures = [oracle.draw(**order) for order in orders]
    outcomes, counting, faults_are_over = Counter(), threading.Lock(), threading.Event()
    is_pausing = threading.Event()
    with (
        serving(demo_repository, stderr=subprocess.PIPE, preexec_fn=allow_1024_files) as server,
        Client(server.url("http"), timeout=120, retries=0) as plain,
        Client(server.gateway, timeout=120, retries=0) as through_gateway,
        http(server) as api,
        Client(server.url("grpc"), timeout=120, retries=0) as grpc,
        ThreadPoolExecutor(CALLERS) as cancellers,
        ThreadPoolExecutor(CALLERS) as callers,
        ExitStack() as leaving,
    ):
        direct = [plain, grpc]
        clients = [*direct, through_gateway, OpenAiCaller(api)]
        models = ("sd_prepare", "_workers-cpu", "sd_finish", "sd_jobs", "sd_stream", "_server")
        stubs = {name: partial(server.stub_of, name) for name in models}
        victims = [*stubs.values(), server.triton, lambda: server.descendants()[0]]
        faults = [("pause", victim) for victim in victims] + [("kill", victim) for victim in victims]
        faults += [("hang", victim) for victim in (stubs["sd_prepare"], stubs["_workers-cpu"], server.triton)]
        sent, expected_restarts = [callers.submit(send, number) for number in range(REQUESTS)], 0
        leaving.callback(callers.shutdown, wait=False, cancel_futures=True)
        for number, (fault, victim) in enumerate(faults, 1):
            # All that were open during the last fault end first, so that no request meets two.
            still_open = [request for request in sent if request.running()]
            for request in (*still_open, *sent[: int(number / len(faults) * SHARE_WITH_FAULTS * REQUESTS)]):
                request.result()
            with silent_connections(server, 1050):
                if fault == "pause":
                    is_pausing.set()
                    with paused(victim()):
                        time.sleep(PAUSE_SECONDS)
                else:
                    is_pausing.clear()
                    if fault == "kill":
                        victim().kill()
                    else:
                        victim().suspend()
                    expected_restarts += 1
                    assert any("Ready again" in line for line in server.process.stderr)
            assert wait_until(lambda: restarts() is not None) and restarts() == expected_restarts
        # gRPC takes a while to reconnect.
        wait([request for request in sent if request.running()])
        sent[int(1.5 * SHARE_WITH_FAULTS * REQUESTS)].exception()
        faults_are_over.set()
        megabytes = []
        while not sent[-1].done():
            megabytes.append(memory())
            time.sleep(2)
        for request in sent:
            request.result()
        assert restarts() == expected_restarts and not load_of(plain)["queued"]

    tenth = max(1, len(megabytes) // 10)
    first, last = median(megabytes[:tenth]), median(megabytes[-tenth:])
    print(
        f"\n{dict(Counter(fault for fault, _ in faults))}; {dict(outcomes)}\n"
        f"PSS {first:.0f} MB, then {last:.0f}, at most {max(megabytes):.0f}"
    )
    assert outcomes.total() == REQUESTS and outcomes["its own right picture"] > 0.75 * REQUESTS
    assert max(megabytes) <= 1.1 * first
