"""The image's pins, and how the server's container ends."""

import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import tomllib

ROOT = Path(__file__).parents[2]


def test_the_image_and_the_cuda_extra_have_one_tensorrt():
    dockerfile = (ROOT / "Dockerfile").read_text()
    release, version = re.search(r"Release (\d\d\.\d\d) has TensorRT ([\d.]+\d)", dockerfile).groups()
    assert f"\nFROM nvcr.io/nvidia/tritonserver:{release}-py3\n" in dockerfile
    assert re.search(r"pip install --constraint \S+/constraints.txt .*tensorrt-cu13-bindings", dockerfile)
    constraints = (ROOT / "constraints.txt").read_text().split()
    assert {f"tensorrt=={version}", f"tensorrt-cu13-bindings=={version}"} <= set(constraints)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert f"tensorrt=={version}" in project["optional-dependencies"]["cuda"]
    assert f"release {release} | {version} |" in (ROOT / "docs/deployment.md").read_text()


def container(script, folder):
    """A shell script stands in for the server."""
    code = "import sys; from sdtriton.supervisor.container import keep_serving; sys.exit(keep_serving(sys.argv[1:], 0))"
    command = [sys.executable, "-c", code, "sh", "-c", script]
    return subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@pytest.mark.parametrize(
    ("script", "status", "reason"),
    [("echo Error: no GPU >&2; exit 2", 2, "Error: no GPU"), ("kill -KILL $$", 137, "ended by SIGKILL")],
)
def test_a_server_that_is_never_ready_is_not_started_again(tmp_path, script, status, reason):
    with container(f"echo started; {script}", tmp_path) as process:
        output, errors = process.communicate(timeout=60)
    assert (process.returncode, output) == (status, "started\n") and reason in errors.splitlines()[-1]


def test_a_server_that_was_ready_comes_back_more_often_than_docker_allows(tmp_path):
    script = 'echo >> starts; [ "$(wc -l < starts)" -le 6 ] || exit 1; echo Ready.; kill -KILL $$'
    with container(script, tmp_path) as process:
        output, _ = process.communicate(timeout=60)
    assert (process.returncode, output) == (1, "Ready.\n" * 6)


def test_stopping_lets_the_server_drain_and_asks_for_a_return_after_a_reboot(tmp_path):
    script = "trap 'sleep 0.3; touch drained; exit 0' TERM; echo Ready.; while true; do sleep 0.05; done"
    with container(script, tmp_path) as process:
        assert process.stdout.readline() == "Ready.\n"
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 143
    assert (tmp_path / "drained").exists()
