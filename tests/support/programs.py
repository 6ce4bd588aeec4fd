"""Other people's programs, which the tests run for real."""

import os
import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest


def need(*programs):
    for program in programs:
        if not shutil.which(program):
            stop_without(program)


def stop_without(program):
    """Skips the test. In CI it fails instead, unless the registry has no such program for this architecture."""
    unavailable = []
    if listed := os.environ.get("SDTRITON_UNAVAILABLE_PROGRAMS"):
        unavailable = Path(listed).read_text().split()
    if os.environ.get("SDTRITON_REQUIRE_PROGRAMS") and program not in unavailable:
        pytest.fail(f"{program} is not installed, and CI must run this test")
    pytest.skip(f"{program} is not installed")


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@contextmanager
def daemon(folder, *command, **options):
    with (
        open(folder / f"{command[0]}.log", "w") as log,
        subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, cwd=folder, **options) as process,
    ):
        try:
            yield process
        finally:
            process.kill()
