"""Who is taken and who goes first, on a device of known speed."""

import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest
from tritonclient.utils import InferenceServerException

from sdtriton.client import Client, UnavailableError
from support.commands import error_of, ops
from support.engines import STEP_SECONDS, calls_by_rows, graph_calls
from support.load import MAX_WAIT, SMALL, metric, settled, stalled, start_job, wait_until
from support.pictures import make_photo
from support.stock import infer, post_json

STEPS_IN_MAX_WAIT = round(MAX_WAIT / STEP_SECONDS)


@pytest.fixture
def pool():
    with ThreadPoolExecutor(32) as threads:
        yield threads


@pytest.fixture
def caller(paced, pool):
    with Client(paced.url("grpc"), retries=0) as client:
        yield client


def test_an_idle_server_takes_a_long_job_and_then_refuses_before_any_work(paced, caller, pool):
    long = start_job(pool, caller, "long", 4 * STEPS_IN_MAX_WAIT)
    encoded = [sum(graph_calls(paced, f"sd_{graph}")) for graph in ("text_encoder", "vae_encoder")]
    refusals = settled(lambda: metric(paced, "requests_total", outcome="refused"))
    too_long = {"steps": 3 * STEPS_IN_MAX_WAIT, **SMALL}

    with pytest.raises(UnavailableError, match=f"within {MAX_WAIT} s") as refusal:
        caller.generate("", init_image=make_photo(32, 32), strength=1, **too_long)
    assert 1 <= refusal.value.retry_after <= 20 * MAX_WAIT
    status, body = post_json(paced, prompt="", **too_long)
    assert status == 503 and re.search(r"retry after \d+ s", body["error"])
    with pytest.raises(InferenceServerException, match="retry after") as stock:
        infer(paced, "grpc", prompt=[""], steps=[too_long["steps"]])
    assert stock.value.status() == "StatusCode.UNAVAILABLE"
    assert post_json(paced, prompt="", steps=0)[0] == 400

    assert encoded == [sum(graph_calls(paced, f"sd_{graph}")) for graph in ("text_encoder", "vae_encoder")]
    wait_until(lambda: metric(paced, "requests_total", outcome="refused") == refusals + 3)
    assert caller.generate("", steps=4, **SMALL).image.size == (32, 32)
    assert caller.cancel("long") and long.exception()


def test_a_flood_is_part_served_and_part_refused_and_is_not_batched_for_nothing(paced, caller, pool):
    before = calls_by_rows(paced, "sd_unet")
    jobs = [pool.submit(caller.generate, "", steps=20, **SMALL) for _ in range(16)]
    served = [job.result() for job in jobs if not job.exception()]
    # Each takes a second.
    assert 2 <= len(served) < 16
    assert all(job.exception().retry_after for job in jobs if job.exception())
    calls = Counter(calls_by_rows(paced, "sd_unet")) - Counter(before)
    assert calls[2] > 0.9 * calls.total()
    assert max(result.info["timings"]["queue"] for result in served) > 10 * STEP_SECONDS


def test_urgent_jobs_go_first_then_short_ones(paced, caller, pool):
    jobs = {start_job(pool, caller, "first", 480): "first"}
    with stalled(paced):
        for name, steps, priority in (("middling", 16, 5), ("short", 4, 5), ("urgent", 12, 1)):
            jobs[start_job(pool, caller, name, steps, ("queued", "denoising"), priority=priority)] = name
    ended = as_completed(jobs)
    order = [jobs[next(ended)] for _ in range(3)]
    assert caller.cancel("first")
    assert all(job.result() for job, name in jobs.items() if name != "first")
    assert order[2] == "middling"


def test_the_client_comes_back_when_told_to(paced, caller, pool):
    long = start_job(pool, caller, "long", STEPS_IN_MAX_WAIT // 2)
    news = []
    with Client(paced.url("http"), retries=9) as patient:
        result = patient.generate("", steps=STEPS_IN_MAX_WAIT * 3 // 4, on_progress=news.append, **SMALL)
    assert news[0]["state"] == "refused" and news[0]["retry_after"] >= 1
    assert result.image.size == long.result().image.size


def test_a_deadline_that_cannot_be_met_is_refused_and_never_retried(paced):
    calls, news = sum(graph_calls(paced, "sd_text_encoder")), []
    with Client(paced.url("http")) as client, pytest.raises(UnavailableError, match="deadline passed") as refusal:
        client.generate("", steps=100, deadline=1, on_progress=news.append, **SMALL)
    assert refusal.value.retry_after is None and not news
    assert sum(graph_calls(paced, "sd_text_encoder")) == calls
    assert "deadline passed" in error_of("query", "x", "--steps", 100, "--deadline", 1, "--url", paced.url("grpc"))


def test_a_deadline_that_passes_on_the_way_ends_the_job(paced, caller):
    with stalled(paced):
        with pytest.raises(UnavailableError, match=r"^deadline passed$"):
            caller.generate("", job_id="stalled", steps=10, deadline=3, **SMALL)
        calls = len(graph_calls(paced, "sd_unet"))
    assert caller.progress("stalled")["state"] == "expired"
    caller.generate("", steps=2, **SMALL)
    assert len(graph_calls(paced, "sd_unet")) <= calls + 1 + 2


def test_the_forecast_is_of_this_device(caller):
    info = caller.generate("", steps=30, **SMALL).info
    assert 0.5 < info["predicted_seconds"] / (30 * STEP_SECONDS) < 3
    assert info["timings"]["denoise"] >= 30 * STEP_SECONDS and info["rows_a_call"] == 2


def test_ops_query_gets_more_pictures_than_the_queue_holds(paced, tmp_path):
    flags = ("--steps", 40, "--size", "32x32", "--job-id", "mine", "--url", paced.url("http"))
    ops("query", "x", "-n", 4, *flags, cwd=tmp_path)
    assert len(list(tmp_path.glob("*.png"))) == 4
