"""The gateway's limits on bodies and on linked images, with no server."""

import asyncio
import gzip
import json
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from starlette.requests import Request

from sdtriton.gateway.errors import ApiError
from sdtriton.gateway.http import bodies
from sdtriton.gateway.http.bodies import BodyLimiter
from sdtriton.gateway.http.parsing import JsonOutline, read_fields

AWKWARD = st.text('"\\[]{}n:9 é', max_size=12)


def is_rejected(text, size):
    outline, data = JsonOutline(), text.encode()
    try:
        for start in range(0, len(data), size):
            outline.feed(data[start : start + size])
    except ApiError:
        return True
    return False


@given(AWKWARD, AWKWARD, st.integers(25, 35), st.integers(8, 13), st.integers(1, 40))
def test_the_outline_judges_alike_however_the_text_is_cut(key, text, depth, count, size):
    nested = text
    for _ in range(depth - 1):
        nested = [text, nested]
    body = json.dumps({f"k{key}": nested, "prompt": '"n": 99', "n": count}, ensure_ascii=False)
    assert is_rejected(body, size) == (depth > 32 or count > 10)


def test_a_flood_of_small_values_is_rejected_and_a_long_string_is_not():
    assert is_rejected(json.dumps({"a": [0] * 100_000}), 2**16) and is_rejected(json.dumps([""] * 100_000), 2**16)
    assert not is_rejected(json.dumps({"image": '\\"[' * 10**6}), 2**16)


class Upload:
    """A request whose body arrives as the test says."""

    def __init__(self, limiter, **headers):
        self.messages, self.answered = asyncio.Queue(), asyncio.Event()
        headers = [(name.replace("_", "-").encode(), value.encode()) for name, value in headers.items()]
        self.status = asyncio.ensure_future(
            self.read(limiter, Request({"type": "http", "headers": headers}, self.messages.get))
        )

    async def read(self, limiter, request):
        try:
            async with limiter.hold(request, read_fields):
                await self.answered.wait()
                return 200
        except ApiError as error:
            return error.status

    async def send(self, body, is_all=True):
        self.messages.put_nowait({"type": "http.request", "body": body, "more_body": not is_all})
        await asyncio.wait([self.status], timeout=0.05)
        return self

    async def answer(self):
        self.answered.set()
        return await self.status


def body_of(size):
    return b'{"image": "' + b"x" * (size - 13) + b'"}'


def test_open_requests_share_a_budget_but_for_those_with_no_photo(monkeypatch):
    async def statuses():
        limiter = BodyLimiter()
        first, second, third, small = [
            await Upload(limiter).send(body_of(size)) for size in (200_000,) * 3 + (100_000,)
        ]
        found = [await each.answer() for each in (first, second, third, small)]
        return *found, await (await Upload(limiter).send(body_of(400_000))).answer()

    monkeypatch.setattr(bodies, "_MAX_HELD_BYTES", 400_000)
    assert asyncio.run(statuses()) == (200, 200, 429, 200, 200)


def test_the_upload_that_has_taken_longest_makes_room(monkeypatch):
    async def statuses():
        limiter = BodyLimiter()
        slowest, slow = [await Upload(limiter).send(body_of(size)[:-2], is_all=False) for size in (250_000, 150_000)]
        quick = await Upload(limiter).send(body_of(200_000))
        await slow.send(b'"}')
        return [await each.answer() for each in (slowest, slow, quick)]

    monkeypatch.setattr(bodies, "_MAX_HELD_BYTES", 500_000)
    assert asyncio.run(statuses()) == [429, 200, 200]


@pytest.mark.parametrize("trickle", [b"", b"x"])
def test_an_upload_that_stalls_or_trickles_is_ended(monkeypatch, trickle):
    async def status():
        upload = await Upload(BodyLimiter()).send(b'{"prompt": "', is_all=False)
        while trickle and not upload.status.done():
            await upload.send(trickle, is_all=False)
        return await upload.status

    monkeypatch.setattr(bodies, "_STALL_SECONDS", 0.3)
    assert asyncio.run(status()) == 408


@pytest.mark.parametrize(("extra", "status"), [(0, 200), (1, 413)])
@pytest.mark.parametrize("encoding", ["identity", "gzip", "deflate"])
def test_the_largest_body_however_it_is_packed(encoding, extra, status):
    async def send(body):
        return await (await Upload(BodyLimiter(), content_encoding=encoding).send(body)).answer()

    pack = {"identity": bytes, "gzip": gzip.compress, "deflate": zlib.compress}[encoding]
    assert asyncio.run(send(pack(body_of(64 * 2**20 + extra)))) == status


def test_a_key_of_extra_may_be_called_n():
    assert not is_rejected(json.dumps({"extra": {"n": 50}, "n": 2}), 7)
    assert is_rejected(json.dumps({"extra": {"n": 2}, "n": 50}), 7)
