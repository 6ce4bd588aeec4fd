"""One key floods a real server, and another goes on as usual."""

import asyncio
import json
import random
import subprocess
import time
from statistics import median

import aiohttp
import pytest

from support.commands import ops, serving
from support.gateway import GENERATIONS, PROMPT

MAX_WAIT, SECONDS = 10, 150
REQUEST = {"prompt": PROMPT, "steps": 50, "response_format": "b64_json"}


async def send(session, url, key, **fields):
    """Returns the status, the latency, and when it ended."""
    start = time.monotonic()
    async with session.post(url, json={**REQUEST, **fields}, headers={"Authorization": f"Bearer {key}"}) as response:
        await response.read()
    return response.status, time.monotonic() - start, time.monotonic()


async def arrive(rate, seconds, send_one, seed, after=0):
    """At random times, as independent users do."""
    await asyncio.sleep(after)
    chance, calls, due = random.Random(seed), [], time.monotonic()
    end = due + seconds
    while (due := due + chance.expovariate(rate)) < end:
        await asyncio.sleep(due - time.monotonic())
        calls.append(asyncio.ensure_future(send_one()))
    return await asyncio.gather(*calls)


async def measure_capacity(send_one, seconds=20):
    async def keep_sending():
        count = 0
        while time.monotonic() < end:
            count += (await send_one())[0] == 200
        return count

    start = time.monotonic()
    end = start + seconds
    return sum(await asyncio.gather(*(keep_sending() for _ in range(8)))) / (time.monotonic() - start)


@pytest.fixture(scope="module")
def served(demo_repository):
    with serving(demo_repository, "--max-wait", MAX_WAIT, stderr=subprocess.DEVNULL) as server:
        keys = {
            name: json.loads(ops("keys", "add", name, "--weight", weight, "--state", server.state, "--json").stdout)[
                "key"
            ]
            for name, weight in (("first", 1), ("second", 1), ("heavy", 3))
        }
        yield server.gateway + GENERATIONS, keys


def run(served, *streams):
    """Each stream is a key's name, its multiple of capacity, its fields, and its start and length in seconds."""
    url, keys = served

    async def all_streams():
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:

            def sender(name, fields):
                return lambda: send(session, url, keys[name], **fields)

            capacity = await measure_capacity(sender("first", {}))
            print(f"\nCapacity: {60 * capacity:.0f} images per minute")
            return capacity, await asyncio.gather(
                *(
                    arrive(load * capacity, seconds, sender(name, fields), name, after)
                    for name, load, fields, after, seconds in streams
                )
            )

    return asyncio.run(all_streams())


def served_of(answers):
    return [latency for status, latency, _ in answers if status == 200]


def test_a_light_key_is_served_under_a_flood_at_priority_1(served):
    capacity, (flood, light) = run(
        served, ("first", 10, {"priority": 1}, 0, SECONDS + 15), ("second", 0.2, {}, 15, SECONDS)
    )
    in_time = [latency for latency in served_of(light) if latency <= MAX_WAIT]
    print(
        f"Light key: {len(in_time)} of {len(light)} in time, median {median(in_time):.1f} s, max {max(in_time):.1f} s"
    )
    print(f"Flood: {len(served_of(flood))} of {len(flood)} served, longest {max(served_of(flood)):.1f} s")
    ends = [end for _, _, end in flood]
    print(f"Throughput: {(len(served_of(flood)) + len(in_time)) / (max(ends) - min(ends)) / capacity:.0%} of capacity")
    assert len(in_time) >= 0.99 * len(light) and {status for status, _, _ in flood} == {200, 429}


def test_two_floods_share_the_device_by_weight(served):
    _, (urgent, heavy) = run(
        served, ("first", 5, {"priority": 1}, 0, SECONDS), ("heavy", 3, {"priority": 9}, 0, SECONDS)
    )
    share = len(served_of(heavy)) / (len(served_of(heavy)) + len(served_of(urgent)))
    print(f"The key of weight 3 had {share:.0%} of the pictures")
    assert share == pytest.approx(0.75, abs=0.05)
