"""Measures how long submitting a job takes, in an empty store and in a full one."""

import http.client
import json
import secrets
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from statistics import median, quantiles
from urllib.parse import urlsplit

from sdtriton.client.caller import DEFAULT_KEY
from sdtriton.gateway.jobs.formats import write_request
from sdtriton.gateway.openai_api.requests import parse_image_request
from sdtriton.gateway.openai_api.schema import Generation
from sdtriton.gateway.pictures import Accept
from sdtriton.gateway.store.job_record import NewJob
from sdtriton.gateway.store.store import Store, StoreLocation
from sdtriton.ops.options import print_progress
from sdtriton.supervisor.ports import claim_ports

from ..results import line
from .servers import running, serve_command

_STORED_JOBS = 100_000
_TIMED_JOBS = 2000
_BODY = json.dumps({"prompt": "a red circle on a blue background"})


def _connect(url: str) -> http.client.HTTPConnection:
    return http.client.HTTPConnection(urlsplit(url).netloc)


def _submit(connection: http.client.HTTPConnection, number: int) -> float:
    """Returns the milliseconds until the 202."""
    start = time.perf_counter()
    headers = {"Prefer": "respond-async", "Idempotency-Key": str(number)}
    connection.request("POST", "/v1/images/generations", _BODY, headers)
    response = connection.getresponse()
    assert response.status == 202, response.read()
    response.read()
    return 1000 * (time.perf_counter() - start)


def _fill(folder: Path) -> None:
    """Stores the jobs as a gateway does. Over HTTP, while they were being run, it would take half an hour."""
    request, _ = write_request(parse_image_request(json.loads(_BODY), Generation, Accept("")), None)
    with Store(StoreLocation(folder)) as store:
        for _ in range(_STORED_JOBS):
            unique = secrets.token_hex(16)
            job = NewJob(DEFAULT_KEY, unique, unique, "sd", 5, 1, request, {}, 64 * 64 * 3, None, unique, 2 * unique)
            store.jobs.add(job, is_shared=False)


def measure_store(repository: Path) -> Iterator[str]:
    """Two gateways, each with a store of its own, are timed in turn. Both run their jobs meanwhile, on one server."""
    port = claim_ports("127.0.0.1", {"grpc": 0})["grpc"]
    with ExitStack() as stack:
        # On the repository's disk, since /tmp may be in memory.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=repository.parent)))
        stack.enter_context(running(*serve_command(repository, port)))
        command = ("gateway", "--url", f"grpc://127.0.0.1:{port}", "--state")
        print_progress(f"Storing {_STORED_JOBS:,} jobs")
        _fill(folder / "full")
        empty, full = (
            _connect(stack.enter_context(running(*command, folder / name)).page) for name in ("empty", "full")
        )
        pairs = [(_submit(empty, number), _submit(full, number)) for number in range(_TIMED_JOBS)]
    in_empty, in_full = zip(*pairs, strict=True)
    p99_empty, p99_full = (quantiles(each, n=100)[-1] for each in (in_empty, in_full))
    yield line("to submit to an empty store, median, ms", median(in_empty))
    yield line("to submit to an empty store, p99, ms", p99_empty)
    yield line(f"to submit with {_STORED_JOBS:,} jobs stored, median, ms", median(in_full))
    yield line(f"to submit with {_STORED_JOBS:,} jobs stored, p99, ms", p99_full, most=50)
    yield line("the full store's p99 over the empty one's", p99_full / p99_empty, most=2)
