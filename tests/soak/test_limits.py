"""`make soak`: each stated limit from both sides, and ten times the usual work, with every process's memory capped."""

import json
import resource
import threading
import time
from contextlib import ExitStack
from statistics import median

import numpy as np
import psutil
import pytest
from PIL import Image, PngImagePlugin

from sdtriton.client import Client
from support.commands import serving
from support.gateway import EDITS, GENERATIONS, PROMPT, QUICK, half_sent, http
from support.load import load_of
from support.pictures import file_of, make_photo

MB = 2**20
# Threads' stacks count towards it too.
CAP = 3 * 2**30
PHOTO = file_of(make_photo(32, 32))


@pytest.fixture(scope="module")
def capped(demo_repository):
    with serving(demo_repository, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))) as server:
        yield server
        with Client(server.url("grpc")) as client:
            assert load_of(client)["restarts"] == 0


@pytest.fixture
def api(capped):
    with http(capped) as connected:
        yield connected


def generation(**fields):
    return {"url": GENERATIONS, "json": {**QUICK, **fields}}


def edit(photo=PHOTO, copies=1, **fields):
    return {"url": EDITS, "data": {**QUICK, **fields}, "files": [("image[]", photo)] * copies}


def padded_to(size):
    body = json.dumps({**QUICK, "user": ""}).encode()
    return {"url": GENERATIONS, "content": body[:-2] + b"x" * (size - len(body)) + body[-2:]}


def with_text(size):
    text = PngImagePlugin.PngInfo()
    text.add_text("history", " " * size, zip=True)
    return file_of(make_photo(32, 32), pnginfo=text)


def rows(count):
    inputs = [{"name": "prompt", "datatype": "BYTES", "shape": [count, 1], "data": [""] * count}]
    return {"url": "/v2/models/sd/infer", "json": {"inputs": inputs}}


# Each makes a request at the limit when it is given 0, and just past it when it is given 1.
LIMITS = {
    "body": lambda more: padded_to(64 * MB + more),
    "nesting": lambda more: generation(user=json.loads("[" * (31 + more) + "]" * (31 + more))),
    "JSON outside strings": lambda more: generation(user=[0] * (32_000 + 1000 * more)),
    "files": lambda more: edit(copies=20 + more),
    "fields": lambda more: edit(user=["x"] * (97 + more)),
    "a field": lambda more: edit(user="x" * (MB + more)),
    "n": lambda more: generation(n=10 + more),
    "rows": lambda more: rows(8 + more),
    "steps": lambda more: generation(steps=500 + more),
    "area": lambda more: generation(size=f"{128 + more}x128"),
    "side": lambda more: generation(size=f"{256 + more}x8"),
    "job_id": lambda more: generation(job_id="x" * (200 + more)),
    "characters": lambda more: generation(prompt=PROMPT.ljust(10_000 + more)),
    "tokens": lambda more: generation(prompt="a " * (4050 + more)),
    "brackets": lambda more: generation(prompt="[" * (100 + more), prompt_syntax="a1111"),
    "versions": lambda more: generation(
        prompt=f"[{'|'.join(map(str, range(128 + more)))}]", prompt_syntax="a1111", steps=130
    ),
    "a photo's bytes": lambda more: edit(PHOTO.ljust(60 * MB + more, b"\0")),
    "a PNG's pixels": lambda more: edit(file_of(Image.new("RGBA", (10_000 + more, 10_000), "red"), compress_level=1)),
    "a JPEG's pixels": lambda more: edit(file_of(Image.new("RGB", (21_000 + more, 10_000), "red"), "JPEG")),
    "a PNG's text": lambda more: edit(with_text(64 * MB - 1 + 2 * more)),
}


@pytest.mark.parametrize("limit", LIMITS)
def test_just_within_and_just_past(api, limit):
    within = api.post(**LIMITS[limit](0))
    assert within.status_code == 200, within.text
    assert api.post(**LIMITS[limit](1)).status_code == (413 if limit == "body" else 400)


def test_sixteen_slow_uploads_keep_nobody_out(capped, api):
    with ExitStack() as uploads:
        for _ in range(16):
            start = b'{"user": "'.ljust(64 * MB - 100, b"x")
            uploads.enter_context(half_sent(capped.gateway, {"Content-Length": 64 * MB}, start))
        assert api.post(**generation()).status_code == 200
        assert api.post(**edit(PHOTO.ljust(10 * MB, b"\0"))).status_code == 200


def grainy_jpeg(width, height):
    grain = np.random.default_rng(0).integers(0, 24, (height, width, 3), np.uint8)
    return file_of(Image.fromarray(np.asarray(make_photo(width, height)) // 2 + grain), "JPEG", quality=92)


def test_ten_times_the_work_takes_no_more_than_ten_times_the_memory(capped, api):
    """It prints the times too."""
    processes = [psutil.Process(capped.process.pid), *capped.descendants()]

    def megabytes():
        return sum(process.memory_info().rss for process in processes) / 1e6

    def measure(request):
        def watch():
            while not ended.wait(0.01):
                samples.append(megabytes())

        time.sleep(1)
        samples, ended, start = [megabytes()], threading.Event(), time.monotonic()
        threading.Thread(target=watch).start()
        try:
            assert api.post(**request).status_code == 200
        finally:
            ended.set()
        return time.monotonic() - start, max(samples) - samples[0]

    settings, photo = {"steps": 30, "size": "64x64"}, grainy_jpeg(4000, 3000)
    large = photo.ljust(32 * MB, b"\0")
    pairs = {
        "photo, 12 to 120 MP": (edit(photo, **settings), edit(grainy_jpeg(12_650, 9490), **settings)),
        "prompt, 400 to 4,000": [generation(prompt=(f"{PROMPT}, " * 120)[:size], **settings) for size in (400, 4000)],
        "n, 1 to 10": [edit(photo, n=n, **settings) for n in (1, 10)],
        "n with 32 MB": [edit(large, n=n, **settings) for n in (1, 10)],
    }
    for name, pair in pairs.items():
        usual, tenfold = ([median(each) for each in zip(*map(measure, [r] * 3), strict=True)] for r in pair)
        print(f"\n{name}: {usual[0]:.2f} s and {usual[1]:.0f} MB, then {tenfold[0]:.2f} s and {tenfold[1]:.0f} MB")
        # Under 5 MB is noise.
        assert tenfold[1] <= (1.5 if "32 MB" in name else 10) * max(5, usual[1])
