import json
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from sdtriton.client import Client
from support.commands import OPS, ops
from support.engines import STEP_SECONDS
from support.load import SMALL, metric, settled, start_job, wait_until


def test_metrics_agree_with_the_pictures_info(paced):
    def read():
        return {
            "pictures": metric(paced, "pictures_total", pipeline="sd"),
            "calls": metric(paced, "unet_calls_total", rows="2"),
            "decoded": metric(paced, "graph_calls_total", graph="vae_decoder", rows="1"),
            "busy": metric(paced, "device_busy_seconds_total", graph="unet"),
            "timed": metric(paced, "stage_seconds_count", stage="total"),
            **{
                stage: metric(paced, "stage_seconds_sum", stage=stage)
                for stage in ("prepare", "queue", "denoise", "finish")
            },
        }

    with Client(paced.url("grpc")) as client:
        before = settled(read)
        timings = client.generate("", steps=12, **SMALL).info["timings"]
    wait_until(lambda: read()["timed"] > before["timed"] and read()["decoded"] > before["decoded"])
    added = {name: value - before[name] for name, value in read().items()}
    assert (added["pictures"], added["calls"], added["timed"], added["decoded"]) == (1, 12, 1, 1)
    assert added["busy"] >= 11 * STEP_SECONDS
    assert {stage: added[stage] for stage in timings} == pytest.approx(timings, abs=1e-3)


def test_status_shows_the_load_and_names_a_bottleneck(paced):
    with Client(paced.url("grpc")) as client, ThreadPoolExecutor(1) as pool:
        start_job(pool, client, "watched", 500)
        assert wait_until(lambda: metric(paced, "backlog_seconds", pipeline="sd")) > 200 * STEP_SECONDS
        with subprocess.Popen(
            [OPS, "status", "--watch", "--json", "--url", paced.url("http")], stdout=subprocess.PIPE
        ) as watch:
            loads = (json.loads(line)["pipelines"]["sd"]["load"] for line in watch.stdout)
            # Other tests may be starving the CPU, which is then the right answer.
            load = next(load for load in loads if load["bottleneck"] in ("unet", "cpu"))
            watch.send_signal(signal.SIGINT)
            assert watch.wait() == 0
        shown = ops("status", "--url", paced.url("grpc")).stdout
        client.cancel("watched")
    assert load["queued"] == 1 and load["backlog_seconds"] > 0 and load["busy"]["unet"] > 0
    assert "1 request, " in shown and "bottleneck  " in shown
