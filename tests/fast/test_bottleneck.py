import subprocess
import sys

import psutil
import pytest

from sdtriton.runtime.monitoring.cpu import read_cpu_seconds
from sdtriton.runtime.monitoring.load import name_bottleneck

CALM = {"server": 0.3, "others": 0.05, "idle": 0.65, "throttled": 0}


@pytest.mark.parametrize(
    ("device", "queued", "busy", "cpu", "slowest", "name", "words"),
    [
        ("cpu", 0, {}, {"others": 0.95, "idle": 0}, "denoise", "none", "idle"),
        ("gpu", 1, {"unet": 0.3}, {}, "denoise", "none", "70% of its time to spare"),
        ("cpu", 9, {"unet": 0.95}, {"server": 0.95, "idle": 0}, "queue", "unet", "95% of the time"),
        ("gpu", 9, {"unet": 0.3, "vae_decoder": 0.7}, {}, "finish", "vae_decoder", "70% of the time"),
        ("cpu", 9, {"unet": 1}, {"others": 0.6, "idle": 0}, "queue", "cpu", "other programs take 60%"),
        ("cpu", 9, {"unet": 1}, {"throttled": 0.5}, "queue", "cpu", "CPU limit"),
        ("gpu", 9, {"unet": 0.9}, {"server": 0.95, "idle": 0}, "queue", "cpu", "feed the GPU"),
        ("gpu", 9, {"unet": 0.2}, {}, "prepare", "prepare", "smaller photos"),
        ("gpu", 9, {"unet": 0.2}, {}, "queue", "queue", "other pipelines"),
    ],
)
def test_the_bottleneck(device, queued, busy, cpu, slowest, name, words):
    timings = {"prepare": 1, "queue": 1, "denoise": 1, "finish": 1, slowest: 9}
    load = {"queued": queued, "busy": {"unet": 0, **busy}, "cpu": {**CALM, **cpu}, "timings": timings}
    found, advice = name_bottleneck(load, device)
    assert found == name and words in advice


def test_another_programs_work_is_not_the_servers():
    with subprocess.Popen(["sleep", "60"]) as idle:
        server = [psutil.Process(idle.pid)]
        before = read_cpu_seconds(server)
        subprocess.run([sys.executable, "-c", "import time\nwhile time.process_time() < 0.5: pass"], check=True)
        after = read_cpu_seconds(server)
        idle.kill()
    assert after.others - before.others > 0.3 and after.server - before.server < 0.05
