import time

import pytest

from sdtriton.client import UnavailableError
from sdtriton.runtime.scheduling.admission import NewRequest
from sdtriton.runtime.state import server_status
from sdtriton.runtime.state.database import SharedState
from sdtriton.runtime.state.device_queue import DeviceQueue, Progress, StoppedError
from sdtriton.runtime.state.job_progress import ProgressReader, cancel


@pytest.fixture
def clock(monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    return now


def book(queue, work, *job_ids):
    return queue.book(NewRequest(work), time.monotonic(), 10, job_ids)


def test_pipelines_on_one_device_count_each_others_load_but_keep_their_own_handles(tmp_path, clock):
    first, second, apart = (
        DeviceQueue(SharedState(tmp_path), *names) for names in (("gpu", "a"), ("gpu", "b"), ("cpu", "c"))
    )
    book(first, 20, "job")
    assert book(second, 15, "job").forecast == 35 and book(apart, 15).forecast == 15
    with pytest.raises(UnavailableError, match="retry after 2 s"):
        book(first, 15)
    cancel(second, "job")
    assert [ProgressReader([queue]).of("job")["state"] for queue in (first, second, apart)] == [
        "queued",
        "cancelled",
        "unknown",
    ]
    assert book(first, 15).forecast == 35


def test_a_flood_of_refusals_does_not_disturb_the_ledgers_readers(tmp_path, clock):
    queue, reader = DeviceQueue(SharedState(tmp_path), "cpu", "sd"), SharedState(tmp_path)
    book(queue, 45)
    changes = 0
    for _ in range(50):
        clock[0] += 0.01
        with pytest.raises(UnavailableError):
            book(queue, 15)
        changes += reader.has_changed()
    assert changes == 1


def test_a_job_that_is_cancelled_between_stages_goes_no_further(tmp_path, clock):
    queue = DeviceQueue(SharedState(tmp_path), "cpu", "sd")
    ticket = book(queue, 5, "job").ticket
    queue.hand_over(ticket, Progress(4, None, 10))
    cancel(queue, "job")
    with pytest.raises(StoppedError, match="cancelled"):
        queue.take_up(ticket, "denoise")


def test_a_request_that_triton_drops_between_stages_stops_counting_but_a_late_one_is_not_lost(tmp_path, clock):
    queue = DeviceQueue(SharedState(tmp_path), "cpu", "sd")
    ticket = book(queue, 45, "job").ticket
    queue.hand_over(ticket, Progress(44, None, 10))
    assert server_status.count_requests(queue.ledger) == 1
    clock[0] += 5
    # It is no load any more, but a reload still waits for it, since the next stage may only have paused.
    assert server_status.count_requests(queue.ledger) == 1 and not queue.tickets()
    clock[0] += 15
    assert server_status.count_requests(queue.ledger) == 0
    queue.take_up(ticket, "denoise")
    assert [each.id for each in queue.next_for_workers(8)] == [ticket]
