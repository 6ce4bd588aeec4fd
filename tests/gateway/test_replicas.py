"""Two real Tritons behind one gateway."""

import asyncio
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from sdtriton.client import Client, ServerConnectionError
from sdtriton.client.encoding import encode_inputs
from sdtriton.gateway.context import GatewayContext
from sdtriton.gateway.keys.meter import UsageMeter
from sdtriton.gateway.log.record import RequestRecord
from sdtriton.gateway.replicas import discovery, replica, restarts
from sdtriton.gateway.replicas.job import DispatchedJob
from support import engines
from support.commands import serving
from support.gateway import GENERATIONS, PROMPT, gateway_over, http
from support.load import SMALL, load_of, stalled, start_job, wait_until
from support.pictures import TOLERANCE, difference
from support.stock import open_base64

REQUEST = {"prompt": PROMPT, **SMALL}


def quick_job():
    return DispatchedJob("sd", encode_inputs({**REQUEST, "steps": 2, "job_id": "quick"}), RequestRecord())


def size_of(outputs):
    return open_base64(outputs["image"][0, 0]).size


def test_jobs_go_where_the_wait_is_least_and_outlive_their_replica(roomy, demo_repository, tmp_path, oracle):
    with (
        serving(demo_repository, "--max-wait", 10**6, env=engines.wrapped_by(engines.paced)) as other,
        gateway_over("--url", roomy.url("grpc"), "--url", other.url("grpc")) as gateway,
        http(gateway) as api,
        Client(roomy.url("grpc")) as first,
        Client(other.url("grpc")) as second,
        ThreadPoolExecutor(16) as pool,
    ):

        def send(job_id, steps, to):
            # The gateway's readings are up to a tenth of a second old.
            wait_until(
                lambda: api.get("/v1/status").json()["queued"] == first.load()["queued"] + second.load()["queued"]
            )
            answer = pool.submit(api.post, GENERATIONS, json={**REQUEST, "job_id": job_id, "steps": steps, "seed": 5})
            wait_until(lambda: any("step" in each.progress(job_id) for each in (first, second)))
            assert "step" in to.progress(job_id) and api.get(f"/v1/jobs/{job_id}").json()["steps"] == steps
            return answer

        with stalled(roomy):
            with stalled(other):
                start_job(pool, first, "long", 500, "queued denoising")
                # Round robin, or counting requests, would send one of these behind the long job.
                answers = [send(f"short-{number}", 4, to=second) for number in range(4)]
                assert api.post("/v1/jobs/short-3/cancel").json()["state"] == "cancelled"
            assert [answer.result().status_code for answer in answers] == [200, 200, 200, 409]

            with stalled(other):
                answers = [send(f"orphan-{number}", 4, to=second) for number in range(2)]
                other.triton().kill()
            wait_until(lambda: all("step" in first.progress(f"orphan-{number}") for number in range(2)))
            first.cancel("long")
        expected = oracle.draw(PROMPT, seed=5, steps=4, **SMALL)
        for answer in answers:
            assert difference(open_base64(answer.result().json()["data"][0]["b64_json"]), expected) <= TOLERANCE

        # It comes back, takes its share of a burst, and is then stopped under load.
        wait_until(lambda: all(each["ready"] for each in api.get("/v1/status").json()["replicas"]))
        with stalled(roomy), stalled(other):
            answers = [pool.submit(api.post, GENERATIONS, json={**REQUEST, "steps": 8}) for _ in range(8)]
            wait_until(lambda: load_of(first)["queued"] + load_of(second)["queued"] == 8)
            assert 2 <= load_of(second)["queued"] <= 6
            other.process.terminate()
        while other.process.poll() is None:
            assert api.post(GENERATIONS, json={**REQUEST, "steps": 4}).status_code == 200
        assert {answer.result().status_code for answer in answers} == {200}

        # A gateway that is told to stop answers what it has, too.
        with stalled(roomy):
            last = pool.submit(api.post, GENERATIONS, json={**REQUEST, "steps": 20})
            wait_until(lambda: load_of(first)["queued"])
            gateway.process.terminate()
        assert last.result().status_code == 200 and gateway.process.wait(60) == 0


def test_a_job_that_one_replica_refuses_goes_to_the_other(paced, roomy):
    with (
        gateway_over("--url", paced.url("grpc"), "--url", roomy.url("grpc")) as gateway,
        http(gateway) as api,
        Client(paced.url("grpc")) as full,
        Client(roomy.url("grpc")) as slower,
        ThreadPoolExecutor() as pool,
    ):
        refusals = full.load()["requests"]["refused"]
        start_job(pool, slower, "longer", 500)
        start_job(pool, full, "filling", 200)
        answer = pool.submit(api.post, GENERATIONS, json={**REQUEST, "steps": 20, "priority": 9, "job_id": "sent-on"})
        wait_until(lambda: answer.done() or "step" in slower.progress("sent-on"))
        full.cancel("filling")
        slower.cancel("longer")
        assert answer.result().status_code == 200
        wait_until(lambda: full.load()["requests"]["refused"] == refusals + 1)


def test_a_services_name_is_looked_up_again(server, monkeypatch):
    port, addresses, resolve = int(server.address("gRPC").rpartition(":")[2]), [], socket.getaddrinfo

    def look_up(name, *arguments, **options):
        if not addresses:
            raise socket.gaierror
        return [each for address in addresses for each in resolve(address, *arguments, **options)]

    async def follow():
        context = GatewayContext([], UsageMeter(), f"grpc://triton.test:{port}")
        with pytest.raises(ServerConnectionError):
            await context.pool.pipelines()
        addresses.append("127.0.0.1")
        result = await context.dispatcher.generate(quick_job())
        addresses.clear()
        await asyncio.sleep(0.6)
        status = await context.pool.status()
        await context.pool.close()
        return result, status

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    monkeypatch.setattr(discovery, "_LOOKUP_SECONDS", 0.1)
    result, status = asyncio.run(follow())
    # A failed lookup keeps the replicas that were last seen.
    assert size_of(result) == (32, 32) and [each["url"] for each in status["replicas"]] == [server.url("grpc")]


def test_a_replica_that_falls_silent_fails_its_jobs_and_is_passed_over(server, monkeypatch):
    async def generate(*urls):
        context = GatewayContext(urls, UsageMeter())
        try:
            return await context.dispatcher.generate(quick_job())
        finally:
            await context.pool.close()

    # It accepts connections, and says nothing.
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"grpc://127.0.0.1:{silent.getsockname()[1]}"
        assert size_of(asyncio.run(generate(url, server.url("grpc")))) == (32, 32)
        monkeypatch.setattr(replica, "_PING_SECONDS", 0.1)
        monkeypatch.setattr(replica, "_TIMEOUT_SECONDS", 0.2)
        monkeypatch.setattr(restarts, "_REMOTE_SECONDS", 0)
        with pytest.raises(ServerConnectionError, match="did not answer"):
            asyncio.run(generate(url))
