import time

import pytest

from sdtriton.client import UnavailableError
from sdtriton.runtime.scheduling.queued_request import NewRequest
from sdtriton.runtime.state.device_queue import DeviceQueue, StoppedError
from sdtriton.runtime.state.job_progress import ProgressReader
from sdtriton.runtime.state.request_table import Progress
from sdtriton.runtime.state.shared_state import SharedState


@pytest.fixture
def clock(monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    return now


def admit(queue, work, *job_ids):
    return queue.admit(NewRequest(work), time.monotonic(), 10, job_ids)


def test_pipelines_on_one_device_count_each_others_load_but_keep_their_own_job_ids(tmp_path, clock):
    first, second, apart = (
        DeviceQueue(SharedState(tmp_path), *names) for names in (("gpu", "a"), ("gpu", "b"), ("cpu", "c"))
    )
    admit(first, 20, "job")
    assert admit(second, 15, "job").predicted_latency == 35 and admit(apart, 15).predicted_latency == 15
    with pytest.raises(UnavailableError, match="retry after 2 s"):
        admit(first, 15)
    second.cancel("job")
    assert [ProgressReader([queue]).progress_of("job")["state"] for queue in (first, second, apart)] == [
        "queued",
        "cancelled",
        "unknown",
    ]
    assert admit(first, 15).predicted_latency == 35


def test_a_flood_of_rejections_does_not_disturb_other_processes(tmp_path, clock):
    queue, reader = DeviceQueue(SharedState(tmp_path), "cpu", "sd"), SharedState(tmp_path)
    admit(queue, 45)
    changes = 0
    for _ in range(50):
        clock[0] += 0.01
        with pytest.raises(UnavailableError):
            admit(queue, 15)
        changes += reader.has_changed()
    assert changes == 1


def test_a_job_that_is_cancelled_between_stages_goes_no_further(tmp_path, clock):
    queue = DeviceQueue(SharedState(tmp_path), "cpu", "sd")
    request_id = admit(queue, 5, "job").id
    queue.leave_stage(request_id, Progress(4, None, 10))
    queue.cancel("job")
    with pytest.raises(StoppedError, match="cancelled"):
        queue.enter_stage(request_id, "denoise")


def test_a_request_that_triton_drops_between_stages_stops_counting_but_a_late_one_is_not_lost(tmp_path, clock):
    queue = DeviceQueue(SharedState(tmp_path), "cpu", "sd")
    request_id = admit(queue, 45, "job").id
    queue.leave_stage(request_id, Progress(44, None, 10))
    assert queue.state.requests.count_unfinished() == 1
    clock[0] += 5
    # It is no load any more, but a reload still waits for it, since the next stage may only have paused.
    assert queue.state.requests.count_unfinished() == 1 and not queue.requests()
    clock[0] += 15
    assert queue.state.requests.count_unfinished() == 0
    queue.enter_stage(request_id, "denoise")
    assert [each.id for each in queue.next_for_workers(8)] == [request_id]
