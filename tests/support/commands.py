"""Runs `ops` as a user does."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from sdtriton.ops.cli import ops as ops_group

OPS = str(Path(sys.executable).with_name("ops"))
FREE_PORTS = ("--api-port", "0", "--http-port", "0", "--grpc-port", "0", "--metrics-port", "0")


def ops(*arguments, status=0, **options):
    result = subprocess.run([OPS, *map(str, arguments)], capture_output=True, text=True, **options)
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr
    return result


def ops_in_process(*arguments):
    """For commands that would spend most of their time importing PyTorch and diffusers."""
    ops_group.main(list(map(str, arguments)), standalone_mode=False)


def error_of(*arguments, status=1, **options):
    """The message that the command fails with, which is a line or two."""
    _, found, message = ops(*arguments, status=status, **options).stderr.partition("Error: ")
    assert found and 1 <= len(message.splitlines()) <= 2, message
    return message


@dataclass
class Server:
    process: subprocess.Popen
    banner: str
    state: Path

    def address(self, label):
        return re.search(rf"{label} +\w+://([\d.:]+)", self.banner)[1]

    def url(self, protocol):
        return f"{protocol}://{self.address({'http': 'HTTP', 'grpc': 'gRPC'}[protocol])}"

    @property
    def gateway(self):
        return f"http://{self.address('Page')}"

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def stub_of(self, model):
        return next(process for process in self.descendants() if f"/{model}/1/" in " ".join(process.cmdline()))

    def triton(self):
        return self.descendants()[0].children()[0]


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def serving(repository, *flags, **options):
    return running("serve", "--repository", repository, *FREE_PORTS, *flags, **options)


@contextmanager
def running(*arguments, env=os.environ, **options):
    """Each server has a store of its own, unless `env` or a flag names one, since many serve the same repository."""
    with (
        tempfile.TemporaryDirectory() as state,
        subprocess.Popen(
            [OPS, *map(str, arguments)],
            stdout=subprocess.PIPE,
            text=True,
            env={"SDTRITON_STATE": state, **env},
            **options,
        ) as process,
    ):
        try:
            banner = ""
            while "Try:" not in banner:
                line = process.stdout.readline()
                assert line, "ops serve ended before it was ready"
                banner += line
            yield Server(process, banner, Path(state))
        finally:
            # Twice, so that it waits for no request.
            for number in (signal.SIGTERM, signal.SIGINT):
                process.send_signal(number)
                time.sleep(0.3)
