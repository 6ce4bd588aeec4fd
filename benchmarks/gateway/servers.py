"""Runs `ops` as users do, since what its own process costs is part of the figures."""

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

_OPS = str(Path(sys.executable).with_name("ops"))


class Running(NamedTuple):
    process: subprocess.Popen[str]
    page: str
    # Triton's own port, which `ops gateway` lacks.
    http: str | None


@contextmanager
def running(*arguments: object, core: int | None = None) -> Iterator[Running]:
    pinning = [] if core is None else ["taskset", "--cpu-list", str(core)]
    command = [*pinning, _OPS, *map(str, arguments), "--api-port=0"]
    environment = {**os.environ, "SDTRITON_API_KEY": ""}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            assert process.stdout
            banner = "".join(takewhile(lambda line: not line.startswith("Try:"), process.stdout))
            addresses = dict(re.findall(r"(Page|HTTP) +(\S+)", banner))
            yield Running(process, addresses["Page"], addresses.get("HTTP"))
        finally:
            process.terminate()


def serve_command(repository: Path, port: int) -> tuple[object, ...]:
    return "serve", "--repository", repository, "--grpc-port", port, "--http-port=0", "--metrics-port=0"
