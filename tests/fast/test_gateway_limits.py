import asyncio
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from starlette.requests import Request

from sdtriton.gateway import bodies
from sdtriton.gateway.bodies import Bodies, JsonOutline
from sdtriton.gateway.errors import ApiError
from sdtriton.gateway.links import Links

AWKWARD = st.text('"\\[]{}n:9 é', max_size=12)


def is_refused(text, size):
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
    assert is_refused(body, size) == (depth > 32 or count > 10)


def test_a_flood_of_small_values_is_refused_and_a_long_string_is_not():
    assert is_refused(json.dumps({"a": [0] * 100_000}), 2**16) and is_refused(json.dumps([""] * 100_000), 2**16)
    assert not is_refused(json.dumps({"image": '\\"[' * 10**6}), 2**16)


def test_open_requests_share_a_budget_and_a_stalled_one_gives_its_share_back(monkeypatch):
    def request(is_whole=True):
        messages = [{"type": "http.request", "body": b'{"prompt": "abcdef"}', "more_body": not is_whole}]

        async def receive():
            return messages.pop() if messages else await asyncio.Future()

        return Request({"type": "http", "headers": []}, receive)

    async def status_of(held, request):
        try:
            async with held.holding(request):
                return 200
        except ApiError as error:
            return error.status

    async def statuses():
        held = Bodies()
        async with held.holding(request()):
            beside = await status_of(held, request())
        return beside, await status_of(held, request(is_whole=False)), await status_of(held, request())

    monkeypatch.setattr(bodies, "_MAX_HELD_BYTES", 30)
    monkeypatch.setattr(bodies, "_SILENT_SECONDS", 0.5)
    assert asyncio.run(statuses()) == (429, 408, 200)


@pytest.mark.parametrize(("life", "kept"), [(60, [None, b"two", b"six"]), (0, [None] * 3)])
def test_links_end_with_their_room_or_their_time(life, kept):
    links = Links(max_bytes=7, life_seconds=life)
    names = [links.keep(file, "png") for file in (b"one", b"two", b"six")]
    assert list(map(links.find, names)) == kept
