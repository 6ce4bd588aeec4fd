"""Submitting now and collecting later, through gateways over real Triton."""

import base64
import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from sqlalchemy import event

from sdtriton.client import Client, InvalidRequestError, JobNotFoundError, Reason, UnavailableError
from sdtriton.gateway.store.jobs import JobLimits
from sdtriton.gateway.store.usage import today
from support.gateway import EDITS, GENERATIONS, PROMPT, QUICK, problem_of
from support.jobs import ASYNC, NO_TRITON, collect, gateway_here, state_of, submit
from support.load import SMALL, stalled, wait_until
from support.torchserve import PNG

# Each was made by the first code that had its format, and is never made again.
STORES = {number: Path(__file__).parent / f"store-format-{number}" for number in (1, 2)}


@pytest.fixture
def here(server, tmp_path):
    with gateway_here(server.url("grpc"), tmp_path) as running:
        yield running


def without_timings(body):
    ignored = ("timings", "predicted_seconds", "rows_a_call", "device_seconds")
    data = [
        (each["b64_json"], {key: each["info"][key] for key in each["info"].keys() - ignored}) for each in body["data"]
    ]
    return {**body, "created": None, "data": data}


def test_a_result_is_what_waiting_would_have_given(here):
    api, fields = here.api, {**QUICK, "seed": 7, "output_format": "webp", "output_compression": 50}
    for route, request in ((GENERATIONS, {"json": fields}), (EDITS, {"data": fields, "files": {"image": PNG}})):
        waited = api.post(route, **request)
        accepted = api.post(route, **request, headers={"Prefer": "wait=5, Respond-Async"})
        assert accepted.status_code == 202 and accepted.headers["Location"] == f"/v1/jobs/{accepted.json()['job_id']}"
        stored = collect(api, accepted.headers["Location"]).json()
        assert without_timings(stored) == without_timings(waited.json())
        file = base64.b64decode(stored["data"][0]["b64_json"])
        assert api.get(stored["data"][0]["url"]).content == file
        assert collect(api, accepted.headers["Location"], headers={"Accept": "image/*"}).content == file
    several = collect(api, submit(api, n=3, seed=1, response_format="url")).json()["data"]
    assert [(each["info"]["seed"], "b64_json" in each) for each in several] == [(1, False), (2, False), (3, False)]
    assert collect(api, submit(api, {"Accept": "image/jpeg"})).headers["Content-Type"] == "image/jpeg"


def test_an_error_is_what_waiting_would_have_given(here):
    request = {"data": QUICK, "files": {"image": b"not a photo"}}
    waited, accepted = here.api.post(EDITS, **request), here.api.post(EDITS, **request, headers=ASYNC)
    stored = collect(here.api, accepted.headers["Location"])
    assert problem_of(stored, 400) == problem_of(waited, 400) | {"request_id": accepted.headers["X-Request-Id"]}
    assert state_of(here.api, accepted.headers["Location"]) == "invalid"
    for wrong, status in (
        ({"steps": 0}, 400),
        ({"stream": True}, 400),
        ({"model": "none"}, 404),
        ({"job_id": "a/result"}, 400),
    ):
        problem_of(here.api.post(GENERATIONS, json=QUICK | wrong, headers=ASYNC), status)
    assert len(here.api.get("/v1/jobs").json()["data"]) == 1


def test_a_repeat_is_the_same_job(here):
    def send(key, **changes):
        request = {"data": QUICK | changes, "files": {"image": PNG}}
        return here.api.post(EDITS, **request, headers={**ASYNC, "Idempotency-Key": key})

    with ThreadPoolExecutor() as pool:
        [path] = {response.headers["Location"] for response in pool.map(send, ["once"] * 6)}
    collect(here.api, path)
    assert send("once").json()["state"] == "done" and send("twice").headers["Location"] != path
    assert problem_of(send("once", steps=3), 422)["code"] == "idempotency_key_reused"
    named = submit(here.api, job_id="cats/1 é?")
    assert here.api.get(named).json()["job_id"] == "cats/1 é?"
    assert problem_of(here.api.post(GENERATIONS, json={**QUICK, "job_id": "cats/1 é?"}, headers=ASYNC), 409)


def test_jobs_wait_for_room_and_can_be_listed_cancelled_and_deleted(paced, tmp_path):
    with gateway_here(paced.url("grpc"), tmp_path) as here, Client(paced.url("grpc")) as triton:
        api = here.api
        with stalled(paced):
            # Ten times what the server would admit from callers who wait.
            paths = [submit(api, job_id=f"job-{number}", steps=100, scheduler="euler") for number in range(10)]
            hurried = submit(api, deadline=0.5)
            wait_until(lambda: state_of(api, paths[0]) == "denoising" or state_of(api, paths[1]) == "denoising")
            waiting = api.get(f"{paths[5]}/result")
            assert (waiting.status_code, waiting.json()["state"]) == (202, "queued") and waiting.json()["position"] >= 2
            assert problem_of(collect(api, hurried), 408) and state_of(api, hurried) == "expired"
            page = api.get("/v1/jobs", params={"state": "unfinished", "limit": 3, "after": "job-8"}).json()
            assert ([job["job_id"] for job in page["data"]], page["has_more"]) == (["job-7", "job-6", "job-5"], True)
            assert api.delete(paths.pop()).json()["deleted"]
            assert {api.post(f"{path}/cancel").json()["state"] for path in reversed(paths)} == {"cancelled"}
            wait_until(lambda: not triton.load()["queued"])
        assert problem_of(collect(api, paths[0]), 409)["code"] == "cancelled"
        assert problem_of(api.get("/v1/jobs/job-9/result"), 404)["code"] == "job_not_found"
        assert problem_of(api.get("/v1/jobs?state=nearly"), 400)["param"] == "state"


def test_a_waiting_caller_goes_before_stored_jobs_and_a_stop_gives_them_back(paced, tmp_path):
    with gateway_here(paced.url("grpc"), tmp_path) as here:
        # Each is longer than --max-wait, so with these counted, the caller would be rejected.
        paths = [submit(here.api, steps=400, scheduler="euler") for _ in range(2)]
        wait_until(lambda: any(here.api.get(path).json()["step"] for path in paths))
        assert here.api.post(GENERATIONS, json={**QUICK, "priority": 9, "steps": 10}).status_code == 200
        assert "done" not in [state_of(here.api, path) for path in paths]
    with gateway_here(NO_TRITON, tmp_path) as here:
        assert [(job.state, job.interruptions) for job in here.store.jobs.page("default", (), None, 5)] == [
            ("queued", 0)
        ] * 2


def test_results_and_links_outlive_their_gateway_and_work_on_another(server, tmp_path):
    with gateway_here(server.url("grpc"), tmp_path) as first:
        path = submit(first.api)
        pictures = [
            collect(first.api, path).json()["data"][0],
            first.api.post(GENERATIONS, json=QUICK).json()["data"][0],
        ]
    with gateway_here(NO_TRITON, tmp_path) as second:
        assert collect(second.api, path).json()["data"][0]["b64_json"] == pictures[0]["b64_json"]
        for picture in pictures:
            link = picture["url"].removeprefix(first.gateway)
            assert second.api.get(link).content == base64.b64decode(picture["b64_json"])
        assert problem_of(second.api.get(f"/pictures/{'0' * 32}.png"), 404)["code"] == "picture_gone"


def test_a_full_disk_refuses_new_jobs_and_loses_none(here, monkeypatch):
    def fail(descriptor):
        failures.append(descriptor)
        raise OSError(errno.ENOSPC, "No space left on device")

    failures = []
    with monkeypatch.context() as disk:
        disk.setattr(os, "fsync", fail)
        path = submit(here.api, seed=3)
        wait_until(lambda: len(failures) > 1)
        assert here.api.get(f"{path}/result").status_code == 202
        refused = here.api.post(EDITS, data=QUICK, files={"image": PNG}, headers=ASYNC)
        assert "disk is full" in problem_of(refused, 507)["message"]
        # A caller who waits needs no disk.
        [waited] = here.api.post(GENERATIONS, json={**QUICK, "seed": 3, "response_format": "url"}).json()["data"]
        assert "url" not in waited
    assert collect(here.api, path).json()["data"][0]["b64_json"] == waited["b64_json"]

    with monkeypatch.context() as disk:
        disk.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**12, free=10**8))
        assert problem_of(here.api.post(GENERATIONS, json=QUICK, headers=ASYNC), 507)["code"] == "store_full"
    # SQLite gives the same error at this limit as on a full disk.
    event.listen(
        here.store.database._engine, "checkout", lambda connection, *_: connection.execute("PRAGMA max_page_count = 1")
    )
    assert problem_of(here.api.post(GENERATIONS, json={**QUICK, "extra": {"a": "a" * 90_000}}, headers=ASYNC), 507)


def test_the_cap_refuses_new_jobs_until_old_ones_are_deleted(server, tmp_path):
    with gateway_here(server.url("grpc"), tmp_path, JobLimits(max_bytes=7000)) as here:
        path = submit(here.api)
        collect(here.api, path)
        assert "store is full" in problem_of(here.api.post(GENERATIONS, json=QUICK, headers=ASYNC), 507)["message"]
        here.api.delete(path)
        submit(here.api)


def test_the_python_client(here, server, client):
    settings = {**SMALL, "seed": 5, "steps": 10, "strength": 0.7, "init_image": PNG}
    with Client(here.gateway) as stored:
        job_id = stored.submit(f"{PROMPT}\né", idempotency_key="mine", **settings)
        assert stored.submit(f"{PROMPT}\né", idempotency_key="mine", **settings) == job_id
        assert stored.collect(job_id).data == client.generate(f"{PROMPT}\né", **settings).data
        assert stored.progress(job_id)["state"] == "done" and not stored.cancel(job_id)
        long = stored.submit(PROMPT, steps=500, width=128, height=128, job_id="long")
        with pytest.raises(TimeoutError):
            stored.collect(long, wait=0.01)
        assert stored.cancel(long)
        with pytest.raises(UnavailableError) as raised:
            stored.collect(long)
        assert raised.value.reason is Reason.CANCELLED
        assert [job["job_id"] for job in stored.jobs()] == ["long", job_id] and len(stored.jobs("done")) == 1
        stored.delete(job_id)
        with pytest.raises(JobNotFoundError):
            stored.collect(job_id)
        with pytest.raises(InvalidRequestError, match="steps"):
            stored.submit(PROMPT, steps=0)
    for protocol in ("http", "grpc"):
        with Client(server.url(protocol)) as plain, pytest.raises(InvalidRequestError, match="need a gateway"):
            plain.submit(PROMPT)


@pytest.mark.parametrize("version", STORES)
def test_a_store_of_each_format_opens_whole(server, tmp_path, version):
    state = shutil.copytree(STORES[version], tmp_path / "state")
    [photo] = [path.read_bytes() for path in state.glob("photos/*")]
    with gateway_here(server.url("grpc"), state) as here:
        api = here.api
        assert api.get("/v1/jobs", headers={"Authorization": "Bearer secret-of-bob"}).status_code == 401
        api.headers["Authorization"] = "Bearer secret-of-alice"
        assert api.get("/sdapi/v1/options").json()["live_previews_enable"] is (version == 2)
        alice = here.keys.find("secret-of-alice")
        assert (alice.weight, alice.max_priority, alice.daily_seconds, alice.pipelines, alice.loras) == (
            2,
            3,
            500,
            ["sd"],
            [],
        )
        [done] = collect(api, "/v1/jobs/done").json()["data"]
        assert api.get(done["url"]).content == base64.b64decode(done["b64_json"]) and done["info"]["seed"] == 1
        assert problem_of(collect(api, "/v1/jobs/invalid"), 400)["param"] == "image"
        assert problem_of(collect(api, "/v1/jobs/cancelled"), 409)
        request = {"data": {**QUICK, "seed": 2, "n": 2, "job_id": "queued"}, "files": {"image": photo}}
        repeat = api.post(EDITS, **request, headers={**ASYNC, "Idempotency-Key": "once"})
        resumed = collect(api, repeat.headers["Location"]).json()["data"]
        waited = api.post(EDITS, **request).json()["data"]
        assert [each["b64_json"] for each in resumed] == [each["b64_json"] for each in waited]
        first_day = min(here.store.usage.between(today().replace(year=2000), today().replace(year=2400)).items())
        assert first_day[0][1:] == ("alice", "sd") and first_day[1].pictures >= 1
