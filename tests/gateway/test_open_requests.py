"""Progress, cancelling and disconnecting, on a device that can be held still."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from sdtriton.client import Client
from support.engines import graph_calls
from support.gateway import GENERATIONS, PROMPT, events_of, half_sent, http, problem_of
from support.load import SMALL, stalled, start_job, wait_until

REQUEST = {"prompt": PROMPT, **SMALL, "steps": 20}


@pytest.fixture
def api(roomy):
    with http(roomy) as connected:
        yield connected


@pytest.fixture
def direct(roomy):
    with Client(roomy.url("grpc")) as connected:
        yield connected


@pytest.mark.parametrize("stream", [False, True])
def test_a_caller_who_disconnects_cancels_within_a_step(roomy, direct, stream):
    body = json.dumps({**REQUEST, "n": 2, "job_id": f"gone-{stream}", "stream": stream}).encode()
    calls = sum(graph_calls(roomy, "sd_unet"))

    def states():
        return sorted(direct.progress(f"gone-{stream}-{number}")["state"] for number in (1, 2))

    with stalled(roomy):
        with half_sent(roomy.gateway, {"Content-Length": len(body)}, body):
            wait_until(lambda: "unknown" not in states())
        wait_until(lambda: states() == ["cancelled"] * 2)
    direct.generate("", steps=1, **SMALL)
    # Two rows of that last picture, and at most a step of each of the others.
    assert sum(graph_calls(roomy, "sd_unet")) - calls <= 2 + 4


def test_progress_events_tell_the_position_and_the_step(roomy, api, direct):
    with ThreadPoolExecutor() as pool:
        start_job(pool, direct, "ahead", 30)
        with api.stream("POST", GENERATIONS, json={**REQUEST, "stream": True, "progress": True}) as response:
            *progress, last = events_of(response)
    assert last["type"] == "image_generation.completed"
    assert {event["type"] for event in progress} == {"image_generation.progress"}
    assert (progress[0]["state"], progress[0]["position"]) == ("queued", 1)
    steps = [event["step"] for event in progress]
    assert steps == sorted(steps) and steps[-1] > 0


def test_a_job_is_followed_and_cancelled_by_its_id(roomy, api):
    with stalled(roomy), ThreadPoolExecutor() as pool:
        plain = pool.submit(api.post, GENERATIONS, json={**REQUEST, "job_id": "a/b é"})
        assert wait_until(lambda: api.get("/v1/jobs/a%2Fb é").json().get("steps")) == 20
        wait_until(lambda: api.get("/v1/status").json()["queued"] == 1)
        with api.stream("POST", GENERATIONS, json={**REQUEST, "job_id": "streamed", "stream": True}) as response:
            assert api.post("/v1/jobs/streamed/cancel").json()["state"] == "cancelled"
            assert [event["error"]["code"] for event in events_of(response)] == ["cancelled"]
        api.post("/v1/jobs/a%2Fb é/cancel")
    assert problem_of(plain.result(), 409) and plain.result().headers["x-should-retry"] == "false"
    assert api.get("/v1/jobs/nobody").json()["state"] == "unknown"


def test_a_missed_deadline_is_not_to_be_retried(api):
    response = api.post(GENERATIONS, json={**REQUEST, "deadline": 0.01})
    assert problem_of(response, 408)["code"] == "deadline_passed" and response.headers["x-should-retry"] == "false"


def test_more_pictures_than_the_queue_holds_wait_their_turn(paced):
    with http(paced) as api, Client(paced.url("grpc")) as direct:
        refusals = direct.load()["requests"]["refused"]
        response = api.post(GENERATIONS, json={**REQUEST, "steps": 50, "n": 2, "seed": 7, "priority": 9})
        assert [picture["info"]["seed"] for picture in response.json()["data"]] == [7, 8]
        assert direct.load()["requests"]["refused"] > refusals
