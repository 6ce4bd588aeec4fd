"""Triton without `ops serve`."""

import os
import subprocess
from contextlib import contextmanager
from types import SimpleNamespace

from sdtriton.supervisor import installation, launcher
from support.load import is_ready, wait_until
from support.programs import free_ports


@contextmanager
def stock_triton(repository, tmp_path):
    """Started by hand. This build has no backend but Python's, so each graph's model takes its config for that."""
    triton, ports = installation.find_triton(), {}
    # Its metrics port comes first, so the stream model must pass over it when it looks for its own Triton.
    metrics_port, ports["http"], ports["grpc"] = sorted(free_ports(3))
    run_folder = tmp_path / f"sdtriton-stock-{os.getpid()}"
    command = [
        *(
            triton.binary,
            f"--model-repository={repository}",
            "--model-config-name=embedded",
            "--metrics-address=127.0.0.1",
        ),
        f"--metrics-port={metrics_port}",
        f"--backend-directory={triton.backend_directory(run_folder)}",
        f"--backend-config=python,shm-region-prefix-name={run_folder.name}",
        *(
            f"--{name}-{key}={value}"
            for name in ports
            for key, value in (("port", ports[name]), ("address", "127.0.0.1"))
        ),
    ]
    environment = {**installation.environment(), "TMPDIR": str(run_folder)}
    server = SimpleNamespace(
        url=lambda protocol: f"{protocol}://127.0.0.1:{ports[protocol]}", address=lambda _: f"127.0.0.1:{ports['grpc']}"
    )
    # The launcher stops it, and removes its shared memory, when its input closes.
    with subprocess.Popen(
        ["python", launcher.__file__, run_folder, *command], stdin=subprocess.PIPE, env=environment
    ) as process:
        wait_until(lambda: is_ready(server) or process.poll() is not None, 300)
        yield server
