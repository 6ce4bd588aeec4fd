"""Measures two replicas' throughput against one's, and whether they lose requests in a kill and a rolling restart."""

import base64
import io
import itertools
import json
import os
import signal
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import psutil
from PIL import Image

from sdtriton.ops.options import print_progress
from sdtriton.supervisor.ports import claim_ports

from ..peers.traffic import Endpoint, Request, make_photos, make_requests, run_callers
from ..results import line
from .servers import RunningServer, running, serve_command

_CALLERS_PER_REPLICA = 4
_TRIALS = 3
_TRIAL_SECONDS = 12


def measure_replicas(repository: Path) -> Iterator[str]:
    """Serves the repository twice, with a core for each replica, and yields a line for each figure."""
    cores = sorted(os.sched_getaffinity(0))[:2]
    ports = list(claim_ports("127.0.0.1", {"a": 0, "b": 0}).values())
    url_flags = [f"--url=grpc://127.0.0.1:{port}" for port in ports]
    requests = make_requests(make_photos(None, 4), steps=30)
    with ExitStack() as stack:

        def start_replica(index: int) -> RunningServer:
            return stack.enter_context(running(*serve_command(repository, ports[index]), core=cores[index]))

        replicas = [start_replica(0), start_replica(1)]
        # Alone, a replica has its core to itself, since the gateway and the callers use the other.
        over_each = [stack.enter_context(running("gateway", flag)) for flag in url_flags]
        over_both = stack.enter_context(running("gateway", *url_flags))
        yield from _measure_scaling(over_each, over_both, requests)
        yield from _measure_failover(over_both, replicas, start_replica, requests)


def _measure_scaling(
    over_each: list[RunningServer], over_both: RunningServer, requests: Iterator[Request]
) -> Iterator[str]:
    """Compares the throughput of a gateway over both replicas with that of a gateway over each one."""
    trials = []
    for _ in range(_TRIALS):
        trial = [_throughput(gateway, requests, _CALLERS_PER_REPLICA) for gateway in over_each]
        trial.append(_throughput(over_both, requests, 2 * _CALLERS_PER_REPLICA))
        trials.append(trial)
    first, second, both = (median(rates) for rates in zip(*trials, strict=True))
    faster = max(first, second)
    yield line("pictures a minute from the slower replica", min(first, second))
    yield line("from the faster", faster)
    yield line("from two", both)
    yield line("two against the faster", both / faster, least=1.7)


def _measure_failover(
    gateway: RunningServer,
    replicas: list[RunningServer],
    start_replica: Callable[[int], RunningServer],
    requests: Iterator[Request],
) -> Iterator[str]:
    """Counts the requests that succeed while one replica is killed, and then each is restarted in turn."""
    is_over = False
    until_over = itertools.takewhile(lambda _: not is_over, requests)
    with ThreadPoolExecutor(1) as pool:
        traffic = pool.submit(run_callers, _endpoint(gateway), until_over, _CALLERS_PER_REPLICA, 900)
        try:
            for index, stop_signal in ((0, signal.SIGKILL), (1, signal.SIGTERM), (0, signal.SIGTERM)):
                time.sleep(3)
                _stop(replicas[index], stop_signal)
                replicas[index] = start_replica(index)
        finally:
            is_over = True
        answers = traffic.result()
    images = [_open_base64(answer.picture) for answer in answers if answer.status == 200]
    yield line("requests during a kill and a rolling restart", len(answers))
    yield line("of them answered with a picture, %", 100 * len(images) / len(answers), least=100)


def _stop(replica: RunningServer, stop_signal: signal.Signals) -> None:
    """Signals a replica's `ops serve`, and waits for it and its processes to end."""
    descendants = psutil.Process(replica.process.pid).children(recursive=True)
    replica.process.send_signal(stop_signal)
    if stop_signal == signal.SIGKILL:
        # Triton itself is killed too. Its launcher is left to clean up.
        launcher = descendants[0]
        launcher.children()[0].kill()
    replica.process.wait()
    psutil.wait_procs(descendants, timeout=5)


def _throughput(gateway: RunningServer, requests: Iterator[Request], callers: int) -> float:
    """Runs one trial, and returns its images per minute."""
    answers = run_callers(_endpoint(gateway), requests, callers, _TRIAL_SECONDS)
    seconds = max(answer.sent + answer.latency for answer in answers)
    rate = 60 * sum(answer.status == 200 for answer in answers) / seconds
    print_progress(f"{callers} callers: {rate:.0f} pictures a minute")
    return rate


def _endpoint(gateway: RunningServer) -> Endpoint:
    def encode(request: Request) -> bytes:
        # Without a size, the demo would scale the photo down to its own.
        width, height = _open_base64(request["init_image"]).size
        return json.dumps({**request, "size": f"{width}x{height}"}).encode()

    return Endpoint(
        f"{gateway.page}/v1/images/edits", encode, lambda reply: (json.loads(reply)["data"][0]["b64_json"], {})
    )


def _open_base64(text: str) -> Image.Image:
    return Image.open(io.BytesIO(base64.b64decode(text)))
