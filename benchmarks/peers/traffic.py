"""Image-to-image requests from two senders, over plain HTTP, the same for every server."""

import asyncio
import base64
import io
import itertools
import random
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
from PIL import Image, ImageDraw, ImageOps

from sdtriton.client.fields import Values
from sdtriton.client.files.photo_folder import list_photos

Request = Values

REPORTED_SIZES = [(564, 705), (465, 710), (848, 484), (565, 848), (563, 788)]
_SENDERS = 2


class Endpoint(NamedTuple):
    url: str
    encode: Callable[[Request], bytes]
    # To the picture in base64, and any `info`.
    decode: Callable[[bytes], tuple[str, dict[str, Any]]]
    keep_alive: bool = True


class Answer(NamedTuple):
    # From the start of the run.
    sent: float
    latency: float
    # 0 if the connection failed.
    status: int
    picture: str
    info: dict[str, Any]


def make_photos(folder: Path | None, divisor: float) -> list[str]:
    """As base64 JPEGs, with sides divided by `divisor`."""
    if folder:
        import pillow_heif

        pillow_heif.register_heif_opener()
        photos = [ImageOps.exif_transpose(Image.open(path)).convert("RGB") for path in list_photos(folder)[:100]]
    else:
        photos = [Image.new("RGB", size, "blue") for size in REPORTED_SIZES]
        for photo in photos:
            ImageDraw.Draw(photo).circle((photo.width / 2, photo.height / 2), min(photo.size) / 3, "yellow")
    files = []
    for photo in photos:
        file = io.BytesIO()
        photo.resize([max(1, round(side / divisor)) for side in photo.size]).save(file, "JPEG", quality=90)
        files.append(base64.b64encode(file.getvalue()).decode())
    return files


def make_requests(photos: list[str], steps: int) -> Iterator[Request]:
    """Yields the same requests in every run. Each round holds every photo once, in a new order."""
    shuffler, seeds = random.Random(0), itertools.count()
    while True:
        for photo in shuffler.sample(photos, len(photos)):
            prompt = "a red circle on a blue background"
            yield {"prompt": prompt, "init_image": photo, "steps": steps, "strength": 0.75, "seed": next(seeds)}


def send_one(endpoint: Endpoint, request: Request) -> Answer:
    return run_callers(endpoint, iter([request]), callers=1, seconds=3600)[0]


def run_callers(endpoint: Endpoint, queue: Iterator[Request], callers: int, seconds: float) -> list[Answer]:
    """Each caller sends its next request when its last is answered, until the requests or the time run out."""

    async def run() -> list[Answer]:
        answers: list[Answer] = []
        async with _senders(endpoint) as senders:
            start = time.monotonic()

            async def call(sender: aiohttp.ClientSession) -> None:
                while time.monotonic() < start + seconds and (request := next(queue, None)):
                    answers.append(await _send(sender, endpoint, request, start))

            await asyncio.gather(*(call(senders[caller % _SENDERS]) for caller in range(callers)))
        return answers

    return asyncio.run(run())


def run_arrivals(
    endpoint: Endpoint, queue: Iterator[Request], a_minute: float, seconds: float, grace: float
) -> list[Answer]:
    """Poisson arrivals, always at the same moments. What is unanswered `grace` seconds after the last is left out."""

    async def run() -> list[Answer]:
        gaps, due, calls = random.Random(1), 0.0, []
        async with _senders(endpoint) as senders:
            start = time.monotonic()
            while (due := due + gaps.expovariate(a_minute / 60)) < seconds:
                await asyncio.sleep(start + due - time.monotonic())
                calls.append(asyncio.create_task(_send(gaps.choice(senders), endpoint, next(queue), start)))
            answered, unanswered = await asyncio.wait(calls, timeout=grace) if calls else (set(), set())
            for call in unanswered:
                call.cancel()
        return sorted((call.result() for call in answered), key=lambda answer: answer.sent)

    return asyncio.run(run())


@asynccontextmanager
async def _senders(endpoint: Endpoint) -> AsyncIterator[list[aiohttp.ClientSession]]:
    connectors = [aiohttp.TCPConnector(limit=0, force_close=not endpoint.keep_alive) for _ in range(_SENDERS)]
    senders = [aiohttp.ClientSession(connector=each, timeout=aiohttp.ClientTimeout()) for each in connectors]
    try:
        yield senders
    finally:
        await asyncio.gather(*(sender.close() for sender in senders))


async def _send(sender: aiohttp.ClientSession, endpoint: Endpoint, request: Request, start: float) -> Answer:
    body, sent = endpoint.encode(request), time.monotonic()
    try:
        async with sender.post(endpoint.url, data=body, headers={"Content-Type": "application/json"}) as response:
            status, reply = response.status, await response.read()
    except (aiohttp.ClientError, OSError):
        status, reply = 0, b""
    latency = time.monotonic() - sent
    picture, info = endpoint.decode(reply) if status == 200 else ("", {})
    return Answer(sent - start, latency, status, picture, info)
