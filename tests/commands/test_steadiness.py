"""One server, allowed 1,024 open files, meets pauses, a hang, silent connections, a death and at last SIGTERM."""

import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from sdtriton.client import Client, UnavailableError
from support import engines
from support.commands import serving
from support.gateway import EDITS, GENERATIONS, PROMPT, http, problem_of
from support.load import SMALL, allow_1024_files, load_of, paused, silent_connections, stalled, wait_until
from support.pictures import TOLERANCE, difference, file_of, make_photo
from support.stock import open_base64

ORDER = {"prompt": PROMPT, "seed": 1, "steps": 4, **SMALL}
pytestmark = pytest.mark.xdist_group("steadiness")


@pytest.fixture(scope="module")
def troubled(demo_repository):
    with serving(
        demo_repository,
        *("--max-wait", 10**6),
        env=engines.wrapped_by(engines.paced),
        stderr=subprocess.PIPE,
        preexec_fn=allow_1024_files,
    ) as server:
        yield server


@pytest.fixture
def is_right(oracle):
    expected = oracle.draw(**ORDER)
    return lambda picture: difference(picture, expected) <= TOLERANCE


@pytest.fixture
def api(troubled):
    with http(troubled) as connected:
        yield connected


@pytest.fixture
def direct(troubled):
    with Client(troubled.url("grpc"), retries=0) as connected:
        yield connected


def picture_of(response):
    assert response.status_code == 200, response.text
    return open_base64(response.json()["data"][0]["b64_json"])


def logged_until(server, words):
    lines = []
    while words not in "".join(lines[-1:]):
        lines.append(server.process.stderr.readline())
        assert lines[-1], "".join(lines)
    return "".join(lines)


def test_a_pause_of_any_process_loses_nothing(troubled, direct, is_right):
    restarts = load_of(direct)["restarts"]
    with ThreadPoolExecutor() as pool:
        for process in (*map(troubled.stub_of, ("sd_prepare", "_workers-cpu", "sd_finish")), troubled.triton()):
            with paused(process):
                jobs = [pool.submit(direct.generate, **ORDER) for _ in range(3)]
                time.sleep(2.5)
            assert all(is_right(job.result().image) for job in jobs)
    assert load_of(direct)["restarts"] == restarts


def test_a_hang_is_logged_and_restarted_and_deadlines_hold_meanwhile(troubled, api, direct, is_right):
    with ThreadPoolExecutor() as pool, paused(troubled.stub_of("_workers-cpu")) as worker:
        patient = pool.submit(api.post, GENERATIONS, json=ORDER)
        hurried = pool.submit(api.post, GENERATIONS, json={**ORDER, "deadline": 2})
        with pytest.raises(UnavailableError, match="deadline passed"):
            direct.generate(**ORDER, deadline=2)
        assert problem_of(hurried.result(), 408) and worker.is_running()
        assert "_workers-cpu hung for 15 s" in logged_until(troubled, "Triton is restarting")
        wait_until(lambda: api.get("/health/ready").status_code == 503)
        assert is_right(picture_of(patient.result()))
    logged_until(troubled, "Ready again")


def test_amid_silent_connections_a_death_fails_no_request_to_the_gateway(troubled, api, direct, is_right):
    with ThreadPoolExecutor() as pool, silent_connections(troubled, 1050):
        with stalled(troubled):
            as_openai = pool.submit(api.post, GENERATIONS, json=ORDER)
            as_triton = pool.submit(api.post, "/v2/models/sd/generate", json=ORDER)
            wait_until(lambda: direct.load()["queued"] == 2)
            troubled.triton().kill()
        logged_until(troubled, "Triton is restarting")
        # And one that comes while it restarts.
        assert is_right(picture_of(api.post(GENERATIONS, json=ORDER)))
        assert is_right(picture_of(as_openai.result())) and is_right(open_base64(as_triton.result().json()["image"]))
    assert "Traceback" not in logged_until(troubled, "Ready again")


def test_sigterm_answers_all_ten_pictures_of_a_large_photo(troubled, api, direct):
    photo = file_of(make_photo(32, 32)).ljust(32 * 2**20, b"\0")
    with ThreadPoolExecutor() as pool:
        with stalled(troubled):
            edit = pool.submit(api.post, EDITS, data={**ORDER, "n": 10}, files={"image": photo})
            wait_until(lambda: direct.load()["queued"])
            troubled.process.send_signal(signal.SIGTERM)
            wait_until(lambda: direct.load()["closed"])
            # One copy of the photo is on its way at a time.
            assert direct.load()["queued"] == 1
            assert "shutting down" in problem_of(api.post(GENERATIONS, json=ORDER), 503)["message"]
        assert edit.result().status_code == 200, edit.result().text
        assert [picture["info"]["seed"] for picture in edit.result().json()["data"]] == list(range(1, 11))
    assert troubled.process.wait(60) == 0
