"""Measures what keys and the log add to a request.

A whole request varies by more than they take, so this times their own code, with and without, around an empty route.
"""

import asyncio
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sdtriton.client.caller import Caller
from sdtriton.gateway.access import AccessConfig, AccessMiddleware
from sdtriton.gateway.factory import GatewayState, open_state
from sdtriton.gateway.keys.limits import apply_limits, visible_pipelines
from sdtriton.gateway.log.middleware import RequestLogMiddleware
from sdtriton.gateway.log.output import logging_to_stderr
from sdtriton.gateway.log.record import current_request
from sdtriton.gateway.replicas.job import DispatchedJob, as_tensors
from sdtriton.gateway.store.store import Store, StoreLocation
from sdtriton.gateway.store.usage import Amount

from ..results import line

_KEYS = 100
_ROUNDS, _REQUESTS = 10, 1000
_TENSORS = as_tensors({"prompt": "a lighthouse at dawn <lora:ink:0.5>", "seed": 1})
_INFO = {"version": 1, "device_seconds": 1, "timings": {"prepare": 0.01, "queue": 0.5, "denoise": 1, "finish": 0.1}}
_SCOPE = {
    "type": "http",
    "method": "POST",
    "path": "/v1/images/generations",
    "headers": [(b"authorization", b"Bearer 0")],
}


def _guarded_app(state: GatewayState) -> ASGIApp:
    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        """Does all that a request for a picture does for its key and its line, here and in Triton's three stages."""
        request = current_request()
        state.meter.require_quota(request.key)
        visible_pipelines(request.key, {"sd": None})
        job = DispatchedJob("sd", _TENSORS, request)
        request.note(pipeline="sd", **job.prompts)
        apply_limits(request.key, "sd", job.tensors)
        for _ in range(3):
            Caller.from_json(request.caller.to_json())
        request.note_picture(_INFO)
        state.meter.add(request.key, "sd", Amount(1, 1))
        await Response()(scope, receive, send)

    return RequestLogMiddleware(AccessMiddleware(app, AccessConfig(state.keys)))


async def _milliseconds_each(app: ASGIApp) -> float:
    """It is the whole process's CPU time, so it counts the thread that writes the log."""

    async def ignore(message: Message | None = None) -> Any:
        pass

    start = time.process_time()
    for _ in range(_REQUESTS):
        await app(dict(_SCOPE), ignore, ignore)
    await asyncio.sleep(0.3)
    return 1000 * (time.process_time() - start) / _REQUESTS


@contextmanager
def _stderr_to(path: Path) -> Iterator[None]:
    original = os.dup(sys.stderr.fileno())
    with path.open("w") as file:
        os.dup2(file.fileno(), sys.stderr.fileno())
    try:
        yield
    finally:
        os.dup2(original, sys.stderr.fileno())


def measure_keys(repository: Path) -> Iterator[str]:
    with tempfile.TemporaryDirectory(dir=repository.parent) as folder:
        store, log = Store(StoreLocation(Path(folder))), Path(folder, "log")
        for number in range(_KEYS):
            store.keys.add(
                f"key-{number}", str(number), max_priority=3, daily_seconds=1e9, pipelines=["sd"], loras=["ink"]
            )
        with _stderr_to(log), logging_to_stderr("json", False, False), open_state(store, None) as state:
            apps = Response(), _guarded_app(state)
            rounds = [[asyncio.run(_milliseconds_each(app)) for app in apps] for _ in range(_ROUNDS)]
        assert log.read_text().count('"outcome": "done"') == _ROUNDS * _REQUESTS
    yield line("added by keys and the log, ms", median(guarded - bare for bare, guarded in rounds), most=1)
