"""Keys and stored jobs that compete for a simulated device."""

import heapq
import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.simulated_device import MAX_WAIT, Device


def compete(seconds, *streams):
    """Each stream is its load, as a multiple of capacity, when it starts, and its requests' arguments."""
    device, chance, offered = Device(), random.Random(0), Counter()
    arrivals = [(start, index) for index, (_, start, _) in enumerate(streams)]
    heapq.heapify(arrivals)
    while device.now < seconds:
        when, index = heapq.heappop(arrivals)
        load, _, request = streams[index]
        device.run(when - device.now)
        device.offer(**request)
        offered[request["key"]] += 1
        heapq.heappush(arrivals, (when + chance.expovariate(load / request["work"]), index))
    return device, offered


def shares_of(device):
    work = Counter()
    for request, _ in device.ended:
        work[request.key] += request.total_work / device.now
    return work


@pytest.mark.parametrize(("work", "flooders"), [(2, 1), (5, 1), (4, 3)])
def test_a_light_caller_is_served_under_floods_of_urgent_requests(work, flooders):
    floods = [(10, 0, {"key": f"flood-{number}", "work": work, "priority": 1}) for number in range(flooders)]
    device, offered = compete(400 * work, *floods, (0.2, 200, {"key": "light", "work": work}))
    # What the light caller doesn't use goes to the others.
    assert sum(shares_of(device).values()) > 0.99
    device.run(MAX_WAIT)
    assert sum(request.key == "light" for request, _ in device.ended) == offered["light"] > 50
    assert max(seconds for _, seconds in device.ended) <= MAX_WAIT
    # A key evicts only when it becomes active, and then only the latest requests.
    assert len(device.evicted) < len(device.ended) / 10 and all(waited < MAX_WAIT / 2 for _, waited in device.evicted)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ({"work": 2, "priority": 1}, {"work": 2, "priority": 9}, 1 / 2),
        ({"work": 2, "weight": 3}, {"work": 2}, 3 / 4),
        ({"work": 10, "weight": 2}, {"work": 10}, 2 / 3),
        ({"work": 15}, {"work": 1}, 1 / 2),
        ({"work": 2, "deadline": 10}, {"work": 2}, 1 / 2),
    ],
)
def test_two_floods_share_the_device_by_weight(first, second, expected):
    device, _ = compete(2000, (8, 0, {"key": "a", **first}), (3, 0, {"key": "b", **second}))
    assert shares_of(device) == pytest.approx({"a": expected, "b": 1 - expected}, abs=0.04)


def test_a_key_with_long_requests_gets_its_turn_and_shuts_nobody_out():
    long = (5, 0, {"key": "long", "work": 35, "priority": 1})
    device, _ = compete(2000, long, (5, 0, {"key": "short", "work": 2}))
    assert min(shares_of(device).values()) > 0.45
    device, offered = compete(2000, long, (0.2, 0, {"key": "short", "work": 2}))
    device.run(MAX_WAIT)
    assert sum(request.key == "short" for request, _ in device.ended) >= 0.99 * offered["short"]


@pytest.mark.parametrize("others", [0, 1])
def test_a_new_key_gets_in_past_a_burst_that_has_only_just_filled_the_queue(others):
    device = Device()
    for _ in range(others):
        device.offer(1, key="other")
    while isinstance(device.offer(5, priority=1, key="burst"), int):
        pass
    assert isinstance(device.offer(5, key="new"), int) and device.evicted


def test_priority_orders_a_keys_own_requests_and_counts_between_keys_that_are_within_their_shares():
    device = Device()
    assert [device.offer(3, key=key) for key in "aab"] == [0, 1, 1]
    assert device.offer(3, priority=1, key="c") == 0
    assert device.offer(3, priority=2, key="b") == 1


def test_stored_jobs_fill_the_gaps_and_delay_no_caller():
    stored = (5, 0, {"key": "batch", "work": 4, "is_stored": True})
    caller = (0.3, 0, {"key": "caller", "work": 2})
    device, offered = compete(2000, stored, caller)
    alone, _ = compete(2000, caller)
    latencies = [[seconds for each, seconds in run.ended if each.key == "caller"] for run in (device, alone)]
    assert sum(shares_of(device).values()) > 0.99 and len(latencies[0]) >= offered["caller"] - 2
    assert sum(latencies[0]) / len(latencies[0]) < 1.1 * sum(latencies[1]) / len(latencies[1])


@pytest.mark.parametrize("request_", [{"work": 2, "priority": 1}, {"work": 2, "deadline": 20}, {"work": 100}])
def test_stored_jobs_never_starve(request_):
    flood = (request_["work"], 0, {"key": "a", **request_})
    device, _ = compete(3000, (2, 0, {"key": "batch", "work": 4, "is_stored": True}), flood)
    assert 0.02 < shares_of(device)["batch"] < 0.1


def test_stored_jobs_keep_no_long_request_out():
    device = Device()
    assert [device.offer(100, is_stored=True) for _ in range(2)] == [0, 1]
    assert device.offer(100, is_stored=True).retry_after
    assert device.offer(400) == 0


OFFERS = st.tuples(st.floats(0, 10), st.floats(0.1, 70), st.integers(1, 9), st.sampled_from("abc"), st.booleans())


@settings(max_examples=100)
@given(st.lists(OFFERS, max_size=40))
def test_whoever_comes_later_no_request_ends_late_and_none_is_evicted_once_started(offers):
    device = Device()
    for pause, work, priority, key, is_stored in offers:
        device.run(pause)
        device.offer(work, priority, key=key, is_stored=is_stored)
    device.run(10_000)
    assert all(seconds <= request.latency_budget + 1e-3 for request, seconds in device.ended)
    assert not any(request.has_started or request.is_stored for request, _ in device.evicted)
