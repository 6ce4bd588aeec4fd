"""Runs `ops` in a process of its own, as users do, since that process's cost is part of the figures."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from sdtriton.client import SdtritonError

_OPS = str(Path(sys.executable).with_name("ops"))


class RunningServer(NamedTuple):
    """An `ops serve` or `ops gateway` that is ready."""

    process: subprocess.Popen[str]
    # The gateway's URL.
    page: str
    # The URL of Triton's HTTP port, which `ops gateway` lacks.
    http: str | None


@contextmanager
def running(*arguments: object, core: int | None = None) -> Iterator[RunningServer]:
    """Runs `ops` with these arguments while the block lasts. `core` pins it to one CPU core."""
    pinning = [] if core is None else ["taskset", "--cpu-list", str(core)]
    command = [*pinning, _OPS, *map(str, arguments), "--api-port=0"]
    with ExitStack() as stack:
        # Each has a store and a log of its own, as on a machine of its own.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        environment = {**os.environ, "SDTRITON_API_KEY": "", "SDTRITON_STATE": str(folder)}
        log = stack.enter_context((folder / "log").open("w"))
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True, env=environment)
        stack.enter_context(process)
        try:
            assert process.stdout
            banner = "".join(takewhile(lambda line: not line.startswith("Try:"), process.stdout))
            if not banner:
                raise SdtritonError(f"`ops {arguments[0]}` did not start:\n{(folder / 'log').read_text()}")
            addresses = dict(re.findall(r"(Page|HTTP) +(\S+)", banner))
            yield RunningServer(process, addresses["Page"], addresses.get("HTTP"))
        finally:
            process.terminate()


def serve_command(repository: Path, port: int) -> tuple[object, ...]:
    """Returns the arguments of an `ops serve` that has this gRPC port."""
    return "serve", "--repository", repository, "--grpc-port", port, "--http-port=0", "--metrics-port=0"
