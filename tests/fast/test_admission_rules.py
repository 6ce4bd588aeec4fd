"""Admission, on a simulated device with a clock of its own."""

import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sdtriton.runtime.scheduling.admission import MAX_QUEUE
from sdtriton.runtime.scheduling.queued_request import QueuedRequest
from sdtriton.runtime.scheduling.service_rate import ServiceRate
from support.simulated_device import MAX_WAIT, Device


def test_an_idle_server_takes_anything_that_has_no_deadline():
    assert Device().offer(10_000) == 0
    assert Device().offer(100, deadline=101) == 0
    rejection = Device().offer(100, deadline=99)
    assert "deadline passed" in str(rejection) and rejection.retry_after is None


def test_a_rejection_names_a_wait_after_which_the_request_is_taken():
    device = Device()
    assert [device.offer(10) for _ in range(4)] == [0, 1, 2, 3]
    wait = device.offer(15).retry_after
    device.run(wait - 1)
    assert device.offer(15).retry_after == 1
    device.run(1)
    assert device.offer(15) == 4


def test_urgent_then_short_and_otherwise_in_order():
    device = Device()
    offers = [(10, 5), (9, 5), (2, 5), (12, 1), (1, 9), (1, 5)]
    assert [device.offer(*offer) for offer in offers] == [0, 1, 0, 0, 4, 1]


def test_short_jobs_pass_one_that_is_longer_than_max_wait_but_not_for_ever():
    device = Device()
    device.offer(400)
    while not any(request.total_work == 400 for request, _ in device.ended):
        device.offer(5)
        device.run(2)
    assert (
        400 + MAX_WAIT / 2
        < next(seconds for request, seconds in device.ended if request.total_work == 400)
        <= 400 + MAX_WAIT
    )


def test_a_job_that_only_just_fits_in_max_wait_is_passed_by_urgent_jobs_alone():
    device = Device()
    device.offer(0.85 * MAX_WAIT)
    assert device.offer(1).retry_after
    assert device.offer(1, priority=1) == 0


def test_an_urgent_job_finds_room_in_a_queue_that_is_full_for_others():
    device = Device()
    while isinstance(device.offer(2), int):
        pass
    assert device.offer(2, priority=1) == 0


def test_a_deadline_moves_a_job_up_only_as_far_as_it_must():
    device = Device()
    for _ in range(4):
        device.offer(5)
    assert device.offer(5, deadline=16) == 2
    assert "deadline of 6 s; retry after" in str(device.offer(5, priority=9, deadline=6))


def test_a_long_job_that_keeps_coming_back_gets_in_under_a_flood_of_short_ones():
    device, comes_at = Device(), 100
    while True:
        if device.now >= comes_at:
            if isinstance(answer := device.offer(30), int):
                break
            comes_at = device.now + answer.retry_after
        device.offer(1)
        device.run(0.25)
        assert device.now < 100 + 3 * MAX_WAIT
    # And the device never stood idle for its sake.
    assert len(device.ended) > 0.98 * device.now


def test_the_queue_has_a_bound():
    device = Device()
    device.queue = [QueuedRequest(0, 0, 5, 0, 60, None, 1e-6, 1e-6)] * MAX_QUEUE
    assert device.offer(1e-6).retry_after == 1


@pytest.mark.parametrize("slowness", [0.4, 1, 2.5])
def test_at_four_times_its_capacity_it_stays_busy_and_keeps_its_word(slowness):
    device, chance = Device(slowness), random.Random(0)
    while device.now < 1200:
        device.offer(chance.choice([0.5, 1, 1, 4]), chance.choice([1, 5, 5, 5, 9]))
        device.run(chance.expovariate(4 / (1.6 * slowness)))
    # The service rate is learned during the first queue.
    later = [(request, seconds) for request, seconds in device.ended if request.arrival > 20]
    assert max(seconds for _, seconds in later) <= MAX_WAIT
    assert sum(request.total_work for request, _ in device.ended) * slowness > 0.98 * device.now
    assert {request.total_work for request, _ in later} == {0.5, 1, 4}


OFFERS = st.tuples(st.floats(0, 20), st.floats(0.1, 90), st.integers(1, 9), st.just(math.inf) | st.floats(0.1, 200))


@settings(max_examples=100)
@given(st.lists(OFFERS, max_size=40))
def test_whatever_comes_later_every_accepted_job_ends_when_it_was_told(offers):
    device = Device()
    for pause, work, priority, deadline in offers:
        device.run(pause)
        if isinstance(device.offer(work, priority, deadline), int):
            assert any(request.latency_budget <= deadline for request in device.queue)
    device.run(10_000)
    assert all(seconds <= request.latency_budget + 1e-3 for request, seconds in device.ended)


def test_the_safe_slowdown_does_not_count_on_batches():
    rate = ServiceRate()
    for tick in range(1, 200):
        rate.update(tick / 10, requests=8, mean_work=0.1, completed=0.4, saved=0.2)
    assert (rate.expected_slowdown, rate.safe_slowdown) == pytest.approx((0.25, 0.5), rel=0.05)


def test_predictions_are_corrected_by_what_came_of_them():
    rate = ServiceRate()
    for _ in range(50):
        rate.record_latency(predicted=2, position=7, real=3)
    assert (rate.correct_latency(4, 6), rate.correct_latency(4, 0)) == pytest.approx((6, 4), rel=0.01)
