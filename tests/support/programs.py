"""Other people's programs, which the tests run for real."""

import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager

import pytest


def need(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"{missing[0]} is not installed")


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
