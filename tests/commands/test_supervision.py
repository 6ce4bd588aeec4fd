"""Processes that die, memory that runs out, and the end."""

import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from sdtriton.client import Client, ServerConnectionError, ServerError, UnavailableError
from support import engines
from support.commands import error_of, is_gone, serving
from support.engines import calls_by_rows
from support.load import SMALL, is_ready, load_of, metric, start_job, wait_until
from support.pictures import TOLERANCE, difference
from support.streams import sse_events

PROMPT = "a red circle on a blue background"


def test_it_recovers_from_deaths_and_drains_at_the_end(demo_repository, oracle, tmp_path):
    with (
        serving(
            demo_repository, "--max-wait", 600, env=engines.wrapped_by(engines.paced), stderr=subprocess.PIPE
        ) as server,
        Client(server.url("http"), retries=0) as http,
        Client(server.url("grpc"), retries=0) as grpc,
        ThreadPoolExecutor(4) as pool,
    ):
        everything, run_folders = [], []
        for restarts, victim in enumerate((lambda: server.stub_of("_workers-cpu"), server.triton), 1):
            everything += server.descendants()
            run_folders.append(Path(server.triton().cwd()))
            jobs = [start_job(pool, http, "a", 400), start_job(pool, http, "b", 300, "queued")]
            victim().kill()
            for job in jobs:
                assert isinstance(job.exception(60), ServerConnectionError | UnavailableError)
            wait_until(lambda: not is_ready(server))
            assert any("died, so Triton is restarting" in line for line in server.process.stderr)
            assert any("Ready again" in line for line in server.process.stderr)
            assert load_of(http)["restarts"] == restarts
            picture = http.generate(PROMPT, seed=1, steps=3).image
            assert difference(picture, oracle.draw(PROMPT, seed=1, steps=3)) <= TOLERANCE

        everything += server.descendants()
        run_folders.append(Path(server.triton().cwd()))
        jobs = [start_job(pool, http, "c", 80), start_job(pool, grpc, "d", 41, "queued")]
        with sse_events(server, prompt="", steps=21, priority=9, **SMALL) as events:
            next(events)
            server.process.send_signal(signal.SIGTERM)
            wait_until(lambda: not grpc.status()["ready"])
            with pytest.raises(UnavailableError, match="shutting down; retry after"):
                grpc.generate("")
            assert "image" in list(events)[-1]
        assert [job.result().image.size for job in jobs] == [(32, 32)] * 2
        assert server.process.wait(60) == 0

    assert all(map(is_gone, everything))
    assert not any(folder.exists() or list(Path("/dev/shm").glob(f"{folder.name}*")) for folder in run_folders)
    assert "No answer" in error_of("status", "--url", server.url("http"))


@pytest.mark.slow
def test_a_lack_of_memory_shrinks_the_batch_and_a_fault_restarts_the_worker(demo_repository, oracle):
    def draw(seed):
        return client.generate(PROMPT, seed=seed, steps=10, width=32, height=32).image

    with (
        serving(demo_repository, env=engines.wrapped_by(engines.unreliable), stderr=subprocess.PIPE) as server,
        Client(server.url("http"), retries=0) as client,
        ThreadPoolExecutor(16) as pool,
    ):
        Path(server.triton().cwd(), "cramped").touch()
        pictures = list(pool.map(draw, range(32)))
        for seed in range(0, 32, 8):
            assert (
                difference(pictures[seed], oracle.draw(PROMPT, seed=seed, steps=10, width=32, height=32)) <= TOLERANCE
            )
        wait_until(lambda: metric(server, "out_of_memory_total", graph="unet"))
        assert metric(server, "unet_calls_total") == metric(server, "unet_calls_total", rows="2")

        before = calls_by_rows(server, "sd_unet")
        list(pool.map(draw, range(8)))
        assert {rows for rows, count in calls_by_rows(server, "sd_unet").items() if count > before[rows]} == {2}
        with pytest.raises(ServerError, match="unet ran out of memory; ask for a smaller picture"):
            client.generate(PROMPT)
        assert difference(draw(0), pictures[0]) <= TOLERANCE

        Path(server.triton().cwd(), "broken").touch()
        with pytest.raises(UnavailableError, match=r"had a fault.*send the request again"):
            draw(0)
        assert any("illegal memory access" in line for line in server.process.stderr)
        assert any("_workers-cpu died, so Triton is restarting" in line for line in server.process.stderr)
        assert any("Ready again" in line for line in server.process.stderr)
        assert difference(draw(0), pictures[0]) <= TOLERANCE
