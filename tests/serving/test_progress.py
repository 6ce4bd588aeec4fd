"""Following a job, and every way of abandoning one."""

import asyncio
import json
import signal
import subprocess
import urllib.error
from concurrent.futures import ThreadPoolExecutor

import pytest

from sdtriton.client import AsyncClient, Client, InvalidRequestError, ServerConnectionError, UnavailableError
from support.commands import OPS
from support.engines import graph_calls
from support.load import SMALL, metric, settled, stalled, start_job, wait_until
from support.pictures import TOLERANCE, difference
from support.stock import infer, open_base64, outputs_of, post_json
from support.streams import grpc_events, sse_events

PROMPT = "a red circle on a blue background"
both_streams = pytest.mark.parametrize("stream", [sse_events, grpc_events])


@pytest.fixture
def caller(paced):
    with Client(paced.url("http"), retries=0) as client:
        yield client


def assert_freed(server, caller, job_id):
    """After the cancel, at most the step in flight ends."""
    wait_until(lambda: caller.progress(job_id)["state"] == "cancelled")
    calls = len(graph_calls(server, "sd_unet"))
    caller.generate("", steps=3, priority=9, **SMALL)
    assert len(graph_calls(server, "sd_unet")) <= calls + 1 + 3


def test_progress_and_cancelling_by_job_id(paced, caller):
    cancels = settled(lambda: metric(paced, "requests_total", outcome="cancelled"))
    with ThreadPoolExecutor(3) as pool:
        with stalled(paced):
            running = start_job(pool, caller, "running", 6)
            queued = start_job(pool, caller, "queued <b>é", 5, "queued", priority=6)
            waiting = json.loads(outputs_of(post_json(paced, "sd_jobs", job_id="queued <b>é")[1])["info"])
            assert {"state": "queued", "position": 1, "step": 0, "steps": 5}.items() <= waiting.items()
            assert waiting["seconds_left"] > caller.progress("running")["seconds_left"] > 0
            with pytest.raises(InvalidRequestError, match="has not ended"):
                caller.generate("", job_id="running")

            assert post_json(paced, "sd_jobs", job_id="queued <b>é", action="cancel")[0] == 200
            with pytest.raises(UnavailableError, match=r"^cancelled$") as cancelled:
                queued.result()
            assert cancelled.value.retry_after is None
        assert running.result().image.size == (32, 32)
    assert [caller.progress(job)["state"] for job in ("running", "queued <b>é", "?")] == [
        "done",
        "cancelled",
        "unknown",
    ]
    assert not caller.cancel("running") and not caller.cancel("?")
    assert caller.generate("", steps=1, job_id="running")
    wait_until(lambda: metric(paced, "requests_total", outcome="cancelled") == cancels + 1)


def test_cancelling_one_row_ends_its_whole_request(paced, caller):
    with ThreadPoolExecutor(1) as pool:
        request = pool.submit(infer, paced, "grpc", prompt=["", ""], steps=[400, 400], job_id=["", "second"])
        wait_until(lambda: caller.progress("second").get("step"))
        assert caller.cancel("second")
        assert_freed(paced, caller, "second")
        assert "cancelled" in str(request.exception())


@pytest.mark.parametrize("values", [{"action": "cancel"}, {"job_id": "a", "action": "stop"}, {"job_id": "x" * 201}])
def test_a_wrong_question_about_a_job(paced, values):
    status, body = post_json(paced, "sd_jobs", **values)
    assert status == 400 and body["error"].startswith("row 0: ")


@both_streams
def test_a_stream_tells_the_progress_and_ends_with_the_picture(paced, oracle, stream):
    with stream(paced, prompt=PROMPT, seed=1, steps=20, scheduler="euler") as events:
        *before, last = events
    progress = [json.loads(event["progress"]) for event in before]
    steps = [each["step"] for each in progress]
    assert len(set(steps)) >= 3 and steps == sorted(steps) and {each["steps"] for each in progress} == {20}
    assert progress[0]["position"] == 0 and progress[0]["seconds_left"] > progress[-1]["seconds_left"]
    assert json.loads(last["progress"])["state"] == "done" and json.loads(last["info"])["seed"] == 1
    assert difference(open_base64(last["image"]), oracle.draw(PROMPT, seed=1, steps=20, scheduler="euler")) <= TOLERANCE


def test_a_stream_passes_on_an_error(paced):
    with grpc_events(paced, prompt="", steps=0) as events:
        assert list(events) == [{"error": "row 0: steps must be from 1 to 500, not 0"}]
    with pytest.raises(urllib.error.HTTPError) as error, sse_events(paced, prompt="", steps=0):
        pass
    assert error.value.code == 400 and b"steps must be" in error.value.read()


@both_streams
def test_closing_a_stream_cancels_its_job(paced, caller, stream):
    with stream(paced, prompt="", steps=500, **SMALL) as events:
        progress = next(each for event in events if (each := json.loads(event["progress"]))["step"])
    assert_freed(paced, caller, progress["job_id"])


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_ctrl_c_in_ops_query_cancels_its_job(paced, caller, tmp_path, protocol):
    job_id = f"interrupted-{protocol}"
    command = [OPS, "query", "x", "--steps", "500", "--job-id", job_id, "--url", paced.url(protocol)]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as query:
        wait_until(lambda: caller.progress(job_id).get("step"))
        query.send_signal(signal.SIGINT if protocol == "http" else signal.SIGTERM)
        assert query.stderr.read().strip() == "Error: Interrupted"
    assert_freed(paced, caller, job_id)


def test_a_call_that_is_abandoned_cancels_its_job(paced, caller):
    async def cancel_the_task():
        async with AsyncClient(paced.url("grpc")) as client:
            task = asyncio.create_task(
                client.generate("", steps=500, job_id="task", on_progress=lambda _: task.cancel())
            )
            await asyncio.wait([task])

    asyncio.run(cancel_the_task())
    assert_freed(paced, caller, "task")

    with Client(paced.url("http"), timeout=2) as hasty, pytest.raises(ServerConnectionError, match="within 2 s"):
        hasty.generate("", steps=500, job_id="timed out")
    assert_freed(paced, caller, "timed out")

    with pytest.raises(UnavailableError, match="cancelled"):
        caller.generate("", steps=500, on_progress=lambda progress: caller.cancel(progress["job_id"]))
