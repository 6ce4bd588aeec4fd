"""Two replicas with a core each, against one; and the two through a kill and a rolling restart."""

import base64
import io
import itertools
import json
import os
import signal
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import psutil
from PIL import Image

from sdtriton.ops.options import tell
from sdtriton.supervisor.ports import claim_ports

from ..peers.traffic import Endpoint, Order, make_photos, orders, run_callers
from ..results import line
from .servers import Running, running, serve_command

_CALLERS, _TURNS, _TURN_SECONDS = 4, 3, 12


def measure_replicas(repository: Path) -> Iterator[str]:
    cores, ports = sorted(os.sched_getaffinity(0))[:2], list(claim_ports("127.0.0.1", {"a": 0, "b": 0}).values())
    flags, queue = [f"--url=grpc://127.0.0.1:{port}" for port in ports], orders(make_photos(None, 4), steps=30)

    def encode(order: Order) -> bytes:
        """With its size, or the demo would scale the photo down to its own."""
        size = Image.open(io.BytesIO(base64.b64decode(order["init_image"]))).size
        return json.dumps({**order, "size": "{}x{}".format(*size)}).encode()

    def endpoint(gateway: Running) -> Endpoint:
        return Endpoint(
            f"{gateway.page}/v1/images/edits",
            encode,
            lambda reply: (json.loads(reply)["data"][0]["b64_json"], {}),
        )

    def output(gateway: Running, callers: int) -> float:
        answers = run_callers(endpoint(gateway), queue, callers, _TURN_SECONDS)
        rate = 60 * sum(each.status == 200 for each in answers) / max(each.sent + each.latency for each in answers)
        tell(f"{callers} callers: {rate:.0f} pictures a minute")
        return rate

    with ExitStack() as stack, ThreadPoolExecutor(1) as pool:

        def start(number: int) -> Running:
            return stack.enter_context(running(*serve_command(repository, ports[number]), core=cores[number]))

        replicas = [start(0), start(1)]
        # Alone, a replica has its core to itself, since the gateway and the senders use the other.
        *ones, two = (stack.enter_context(running("gateway", *each)) for each in (flags[:1], flags[1:], flags))
        turns = [[*(output(one, _CALLERS) for one in ones), output(two, 2 * _CALLERS)] for _ in range(_TURNS)]
        *singles, both = map(median, zip(*turns, strict=True))
        alone = max(singles)
        yield line("pictures a minute from the slower replica", min(singles))
        yield line("from the faster", alone)
        yield line("from two", both)
        yield line("two against the faster", both / alone, least=1.7)

        is_over = False
        traffic = pool.submit(
            run_callers, endpoint(two), itertools.takewhile(lambda _: not is_over, queue), _CALLERS, 900
        )
        try:
            for number, ending in ((0, signal.SIGKILL), (1, signal.SIGTERM), (0, signal.SIGTERM)):
                time.sleep(3)
                processes = psutil.Process(replicas[number].process.pid).children(recursive=True)
                replicas[number].process.send_signal(ending)
                if ending == signal.SIGKILL:
                    # Triton itself, whose keeper then tidies up.
                    processes[0].children()[0].kill()
                replicas[number].process.wait()
                psutil.wait_procs(processes, timeout=5)
                replicas[number] = start(number)
        finally:
            is_over = True
        answers = traffic.result()
        whole = [
            each for each in answers if each.status == 200 and Image.open(io.BytesIO(base64.b64decode(each.picture)))
        ]
        yield line("requests during a kill and a rolling restart", len(answers))
        yield line("of them answered with a picture, %", 100 * len(whole) / len(answers), least=100)
