"""A key for each caller: what it may do and see, and what it has used."""

import base64
import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from fastapi.routing import iter_route_contexts

from sdtriton.client import AccessDeniedError, Client
from sdtriton.gateway.store.usage import today
from support.commands import error_of, ops, running
from support.gateway import GENERATIONS, PROMPT, QUICK, events_of, http, problem_of
from support.jobs import ASYNC, collect, gateway_here, state_of, submit
from support.load import SMALL, metric, stalled, wait_until
from support.pictures import file_of, make_photo

KEYLESS = {
    "/",
    "/docs",
    "/openapi.json",
    "/health/live",
    "/health/ready",
    "/ping",
    "/pictures/{name}",
    "/page",
    "/docs-files",
}


@pytest.fixture
def here(server, tmp_path):
    with gateway_here(server.url("grpc"), tmp_path) as gateway:
        yield gateway


def routes_of(app):
    """Each method and path in the app's own table."""
    return sorted(
        {(method, route.path) for route in iter_route_contexts(app.routes) for method in route.methods or ["GET"]}
    )


def call(api, method, path, pipeline="tiny"):
    values = {"job_id": "alices", "model": pipeline, "name": pipeline, "version": "1", "rest": ""}
    url = re.sub(r"\{(\w+)(:path)?\}", lambda name: values[name[1]], path)
    body = (
        {"prompt": PROMPT, "model": pipeline, "image": "AAAA"}
        if "edits" in path
        else {"prompt": PROMPT, "model": pipeline}
    )
    if "sdapi" in path:
        options = {"sd_model_checkpoint": pipeline}
        bodies = {
            "txt2img": {"override_settings": options},
            "img2img": {"override_settings": options, "init_images": ["AAAA"]},
            "png-info": {"image": base64.b64encode(file_of(make_photo(8, 8))).decode()},
        }
        body = bodies.get(path.rpartition("/")[2], options)
    return api.request(method, url, json=body)


def test_every_route_refuses_no_key_and_a_revoked_one_and_hides_what_is_anothers(here):
    alice, bob, revoked = here.add_key("alice"), here.add_key("bob", pipelines=["sd"]), here.add_key("revoked")
    here.store.keys.change("revoked", revoked_at=1)
    wait_until(lambda: not here.keys.find(revoked.secret))
    path = submit(alice, job_id="alices", model="tiny")
    collect(alice, path)
    routes = routes_of(here.app)
    assert len(routes) > 50 and {path for _, path in routes} >= KEYLESS
    for method, route in routes:
        if route in KEYLESS:
            continue
        assert [call(api, method, route).status_code for api in (here.api, revoked)] == [401, 401], (method, route)
        response = call(bob, method, route)
        if "{" in route or "images" in route or "2img" in route or (method, route) == ("POST", "/sdapi/v1/options"):
            assert response.status_code == (403 if "{rest" in route else 404), (method, route)
        else:
            assert response.status_code == 200 and not re.search("tiny|alices", response.text), (method, route)
    assert state_of(alice, path) == "done" and [model["id"] for model in alice.get("/v1/models").json()["data"]] == [
        "sd",
        "tiny",
    ]
    # Nothing tells another's from what doesn't exist.
    for url in ("/v1/jobs/{}", "/v1/jobs/{}/result", "/v1/models/{}", "/v2/models/{}/config"):
        answers = [bob.get(url.format(name)) for name in ("alices" if "jobs" in url else "tiny", "absent")]
        if "/v2/" not in url:
            assert len({re.sub("alices|tiny|absent", "", each.json()["error"]["message"]) for each in answers}) == 1
        assert [each.status_code for each in answers] == [404, 404]


def test_a_waiting_callers_job_is_its_keys_own(roomy, tmp_path):
    with gateway_here(roomy.url("grpc"), tmp_path) as here, ThreadPoolExecutor() as pool:
        alice, bob = here.add_key("alice"), here.add_key("bob")
        with stalled(roomy), Client(here.gateway, api_key=bob.secret) as bobs, Client(roomy.url("grpc")) as direct:
            alices = pool.submit(alice.post, GENERATIONS, json={**QUICK, "job_id": "same"})
            wait_until(lambda: alice.get("/v1/jobs/same").status_code == 200)
            assert [bob.get("/v1/jobs/same").status_code, bob.post("/v1/jobs/same/cancel").status_code] == [404, 404]
            assert not bobs.cancel("same") and not direct.cancel("same")
            own = pool.submit(bob.post, GENERATIONS, json={**QUICK, "job_id": "same"})
            wait_until(lambda: bobs.cancel("same"))
            assert own.result().status_code == 409
        assert alices.result().status_code == 200


def test_a_keys_limits_hold_on_every_api(here):
    api = here.add_key("limited", max_priority=7, loras=["ink"])
    for wrong, param in (
        ({"priority": 6}, "priority"),
        ({"loras": "ink, oil:0.5"}, "loras"),
        ({"prompt": "a <lora:oil:1>"}, "loras"),
    ):
        fields = {"prompt": PROMPT, "steps": 2, **wrong}
        for headers in ({}, ASYNC):
            assert problem_of(api.post(GENERATIONS, json=fields, headers=headers), 403)["param"] == param
        for route in ("/v2/models/sd/generate", "/predictions/sd"):
            assert api.post(route, json=fields).status_code == 403
        if "loras" not in wrong:
            assert api.post("/sdapi/v1/txt2img", json=fields).status_code == 403
    assert "--lora-rank" in problem_of(api.post(GENERATIONS, json={**QUICK, "loras": "ink"}), 400)["message"]
    assert collect(api, submit(api, job_id="default priority")).status_code == 200
    assert here.store.jobs.find(here.keys.find(api.secret).id, "default priority").priority == 7


def test_usage_is_counted_and_a_quota_holds_even_for_cancelled_work(roomy, tmp_path):
    def used():
        return next(iter(here.store.usage.between(today(), today()).values()), (0, 0))

    with gateway_here(roomy.url("grpc"), tmp_path) as here:
        api = here.add_key("metered", daily_seconds=1)
        infos = [each["info"] for each in api.post(GENERATIONS, json={**QUICK, "n": 2}).json()["data"]]
        infos.append(collect(api, submit(api)).json()["data"][0]["info"])
        seconds = sum(info["device_seconds"] for info in infos)
        wait_until(lambda: used() == pytest.approx((3, seconds)))
        wait_until(lambda: metric(roomy, "key_pictures_total", key="metered") == 3)
        assert metric(roomy, "key_device_seconds_total", key="metered") == pytest.approx(seconds, abs=0.01)

        with api.stream("POST", GENERATIONS, json={**QUICK, "steps": 500, "stream": True, "progress": True}) as stream:
            next(event for event in events_of(stream) if event["step"] > 25)
        wait_until(lambda: used()[1] > seconds + 1)
        refused = api.post(GENERATIONS, json=QUICK, headers=ASYNC)
        assert problem_of(refused, 429)["code"] == "insufficient_quota" and int(refused.headers["Retry-After"]) <= 86400
        with Client(here.gateway, api_key=api.secret) as client, pytest.raises(AccessDeniedError, match="00:00 UTC"):
            client.generate(PROMPT, **SMALL)


def test_a_new_key_gets_in_at_once_past_a_queue_that_another_has_filled(paced, tmp_path):
    request = {**QUICK, "steps": 10, "scheduler": "euler"}
    with gateway_here(paced.url("grpc"), tmp_path) as here, ThreadPoolExecutor(30) as pool:
        flooder, other = here.add_key("flooder"), here.add_key("other")
        flood = [pool.submit(flooder.post, GENERATIONS, json={**request, "priority": 1}) for _ in range(30)]
        wait_until(lambda: sum(each.done() for each in flood) >= 15)
        assert other.post(GENERATIONS, json=request).status_code == 200
        responses = [each.result() for each in flood]
    assert {each.status_code for each in responses} == {200, 429}
    assert all(each.headers["Retry-After"] for each in responses if each.status_code == 429)


def test_the_commands_change_a_running_gateway_and_the_last_revocation_does_not_open_it(server, tmp_path):
    def keys(*words):
        return ops("keys", *words, cwd=tmp_path).stdout

    def status_with(secret):
        return api.get("/v1/models", headers={"Authorization": f"Bearer {secret}"}).status_code

    assert "There is no store" in error_of("keys", "add", "early", cwd=tmp_path, status=2)
    command = ("gateway", "--api-port", 0, "--url", server.url("grpc"))
    with running(*command, cwd=tmp_path, env={"SDTRITON_STATE": ""}) as gateway, http(gateway) as api:
        assert status_with("none") == 200
        first = json.loads(keys("add", "team-a", "--pipelines", "sd, tiny", "--loras", "none", "--json"))["key"]
        assert [status_with("none"), status_with(first)] == [401, 200]
        api.post(GENERATIONS, json=QUICK, headers={"Authorization": f"Bearer {first}"})
        second = keys("update", "team-a", "--new-secret", "--pipelines", "all").removeprefix("key: ").strip()
        assert [status_with(first), status_with(second)] == [401, 200]
        assert "already" in error_of("keys", "add", "team-a", cwd=tmp_path, status=2)
        keys("revoke", "team-a")
        assert [status_with("none"), status_with(second)] == [401, 401]
    with (
        running(*command, cwd=tmp_path, env={"SDTRITON_STATE": "", "SDTRITON_API_KEY": "own"}) as gateway,
        http(gateway) as api,
    ):
        assert [status_with(second), status_with("own")] == [401, 200]
    [listed] = json.loads(keys("list", "--json"))
    assert listed["revoked_at"] and (listed["pipelines"], listed["loras"]) == (None, [])
    assert re.search(r"team-a +1 +0\.\d+", ops("usage", cwd=tmp_path).stdout)
    stored = b"".join(path.read_bytes() for path in (tmp_path / "models/.sdtriton/state").glob("store.db*"))
    assert b"team-a" in stored and first.encode() not in stored and second.encode() not in stored
    with gateway_here(server.url("grpc"), tmp_path / "models/.sdtriton/state") as restarted:
        assert restarted.api.get("/v1/models").status_code == 401
