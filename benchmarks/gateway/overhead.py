"""Measures the latency and the CPU time that the gateway adds, and how soon it rejects an oversized body."""

import asyncio
import io
import itertools
import json
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from statistics import median
from urllib.parse import urlsplit

import aiohttp
import numpy as np
import psutil
from PIL import Image

from sdtriton.client import AsyncClient
from sdtriton.supervisor.ports import claim_ports

from ..peers.traffic import REPORTED_SIZES
from ..results import line
from .servers import RunningServer, running, serve_command


def _make_photos() -> list[bytes]:
    """Returns a JPEG of each size. They have grain, so that the files are as large as real photos."""
    files = []
    for width, height in REPORTED_SIZES:
        random, file = np.random.default_rng(0), io.BytesIO()
        smooth = Image.fromarray(random.integers(0, 230, (12, 12, 3), np.uint8)).resize((width, height))
        grain = random.integers(0, 25, (height, width, 3), np.uint8)
        Image.fromarray(np.asarray(smooth) + grain).save(file, "JPEG", quality=92)
        files.append(file.getvalue())
    return files


async def _edit(session: aiohttp.ClientSession, page: str, photo: bytes, **fields: object) -> bytes:
    form = aiohttp.FormData({"prompt": "a red circle", **{name: str(value) for name, value in fields.items()}})
    form.add_field("image", photo, filename="photo.jpg")
    async with session.post(f"{page}/v1/images/edits", data=form, raise_for_status=True) as response:
        return await response.read()


async def _added_milliseconds(page: str, url: str, size: Callable[[int], tuple[int, int]]) -> float:
    """Returns the median latency that the gateway adds to a direct gRPC call. `size` gives each photo's output size.

    The requests have a strength of 0, which runs no graph. A graph's own variance would hide the difference.
    """
    photos, added = _make_photos(), []
    async with aiohttp.ClientSession() as session, AsyncClient(url) as client:
        for number in range(200):
            photo = photos[number % len(photos)]
            width, height = size(number % len(photos))
            # The two take turns to go first.
            if number % 2:
                direct = await _overhead_of_direct_call(client, photo, width, height)
                through_gateway = await _overhead_through_gateway(session, page, photo, width, height)
            else:
                through_gateway = await _overhead_through_gateway(session, page, photo, width, height)
                direct = await _overhead_of_direct_call(client, photo, width, height)
            added.append(through_gateway - direct)
    return 1000 * median(added)


async def _overhead_of_direct_call(client: AsyncClient, photo: bytes, width: int, height: int) -> float:
    """Returns a gRPC request's latency in seconds, less the time that Triton says it spent on it."""
    start = time.monotonic()
    result = await client.generate("a red circle", init_image=photo, width=width, height=height, strength=0)
    return time.monotonic() - start - sum(result.info["timings"].values())


async def _overhead_through_gateway(
    session: aiohttp.ClientSession, page: str, photo: bytes, width: int, height: int
) -> float:
    """Returns the same for a request to the gateway."""
    start = time.monotonic()
    body = await _edit(session, page, photo, width=width, height=height, strength=0)
    latency = time.monotonic() - start
    return latency - sum(json.loads(body)["data"][0]["info"]["timings"].values())


async def _share_of_a_core(gateway: RunningServer, **fields: object) -> float:
    """Returns the share of a core that the gateway's process uses at 40 requests a minute."""
    process, photos = psutil.Process(gateway.process.pid), _make_photos()
    async with aiohttp.ClientSession() as session:
        start, cpu_at_start = time.monotonic(), _cpu_seconds(process)
        calls = []
        for number in range(20):
            width, height = REPORTED_SIZES[number % 5]
            call = _edit(session, gateway.page, photos[number % 5], width=width, height=height, **fields)
            calls.append(asyncio.ensure_future(call))
            await asyncio.sleep(60 / 40)
        await asyncio.gather(*calls)
    return (_cpu_seconds(process) - cpu_at_start) / (time.monotonic() - start)


def _cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def _seconds_to_reject(page: str, header: str, chunks: Iterator[bytes]) -> float:
    """Sends a body that is past a limit, and returns how long the rejection took."""
    address, start = urlsplit(page), time.monotonic()
    with socket.create_connection((address.hostname, address.port)) as connection:
        connection.sendall(f"POST /v1/images/edits HTTP/1.1\r\nHost: localhost\r\n{header}\r\n\r\n".encode())
        with suppress(ConnectionError):
            for chunk in chunks:
                connection.sendall(chunk)
        assert connection.recv(12) in (b"HTTP/1.1 400", b"HTTP/1.1 413")
    return time.monotonic() - start


def measure_overhead(repository: Path) -> Iterator[str]:
    """Serves the repository, and yields a line for each figure."""
    port = claim_ports("127.0.0.1", {"grpc": 0})["grpc"]
    with running(*serve_command(repository, port)) as server:
        url = f"grpc://127.0.0.1:{port}"
        for name, size in (("128 px", lambda _: (128, 128)), ("the photo's size", REPORTED_SIZES.__getitem__)):
            yield line(
                f"added at the median, answering at {name}, ms",
                asyncio.run(_added_milliseconds(server.page, url, size)),
                most=5,
            )
        share = asyncio.run(_share_of_a_core(server, strength=0, stream=True, progress=True))
        yield line("of a core at 40 photos a minute, supervisor included, %", 100 * share, most=10)
        megabyte, opening = b"x" * 10**6, [b'1\r\n"\r\n']
        for name, header, chunks in (
            ("1 GB", "Content-Length: 1000000000", itertools.repeat(megabyte, 1000)),
            ("1 GB in chunks", "Transfer-Encoding: chunked", opening + [b"f4240\r\n" + megabyte + b"\r\n"] * 1000),
            ("JSON 200,000 deep", "Content-Length: 400000", [b"[" * 200_000, b"]" * 200_000]),
        ):
            yield line(f"to refuse {name}, s", _seconds_to_reject(server.page, header, iter(chunks)), most=1)
