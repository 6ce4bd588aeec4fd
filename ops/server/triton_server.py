"""Starts, watches and stops the `tritonserver` binary."""

import http.client
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import psutil

from ...client.errors import SdtritonError
from ...export.repository import open_repository
from ...export.target import STOCK_CONFIG
from ...runtime.numpy_check import require_numpy_1
from . import installation, keeper
from .placement import link_pipeline, place
from .ports import claim_ports
from .shared_memory import check_shared_memory

_FREE_PORTS = {"http": 0, "grpc": 0, "metrics": 0}
# What Triton says on any machine without a GPU.
_NO_GPU_NOTICE = re.compile(
    r"CUDA driver|pinned (system )?memory|CUDA memory pool|number of CUDA devices|CudaDriverHelper"
)
_LOG_PREFIX = re.compile(r"^[IWE]\d{4} [\d:.]+ \d+ \S+\] ")


class TritonServer:
    """Serves a repository, from when the `with` block is entered until it is left."""

    def __init__(
        self,
        repository: Path,
        host: str = "127.0.0.1",
        ports: dict[str, int] = _FREE_PORTS,
        log: Callable[[str], None] = lambda line: None,
        verbose: bool = False,
        allow_cpu: bool = False,
    ) -> None:
        require_numpy_1()
        self.manifests = open_repository(repository)
        self.triton = installation.find_triton()
        self.placements = {
            manifest.name: place(manifest, repository, self.triton, allow_cpu, log) for manifest in self.manifests
        }
        for warning in filter(None, [self.triton.note, check_shared_memory(self.manifests)]):
            log(f"Warning: {warning}.")
        self.ports = claim_ports(host, ports)
        self._repository = repository.resolve()
        self._host = host
        self._log = log
        self._verbose = verbose
        self._ready = False
        self._errors: deque[str] = deque(maxlen=200)

    def url(self, protocol: str) -> str:
        host = f"[{self._local_host}]" if ":" in self._host else self._local_host
        return f"{'grpc' if protocol == 'grpc' else 'http'}://{host}:{self.ports[protocol]}"

    def __enter__(self) -> "TritonServer":
        self._start()
        try:
            while not self._answers_ready():
                if self._keeper.poll() is not None:
                    self._log_reader.join(5)
                    cause = self._errors[0][:300] if self._errors else f"exit status {self._keeper.returncode}"
                    raise SdtritonError(f"Triton could not start: {cause}\n`ops serve --verbose` shows its whole log.")
                time.sleep(0.1)
            self.processes = psutil.Process(self._keeper.pid).children(recursive=True)
        except BaseException:
            self._stop()
            raise
        self._ready = True
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop()

    def watch(self) -> None:
        """Blocks while all is well. Triton itself stays "ready" when a model's process dies, and its requests hang."""
        while self._keeper.poll() is None and all(map(_is_alive, self.processes)):
            time.sleep(0.5)
        raise SdtritonError("One of Triton's processes died, so the server stopped; check for a lack of memory (dmesg)")

    @property
    def _local_host(self) -> str:
        return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self._host, self._host)

    def _start(self) -> None:
        # Triton passes its paths through a shell unquoted, so it sees only links in a plainly named folder.
        plain = re.fullmatch(r"[\w/.-]+", tempfile.gettempdir(), re.ASCII)
        run_folder = Path(tempfile.mkdtemp(prefix="sdtriton-", dir=None if plain else "/tmp"))
        try:
            for name, placement in self.placements.items():
                link_pipeline(self._repository, name, placement, run_folder / "models")
            self._keeper = subprocess.Popen(
                [sys.executable, "-I", keeper.__file__, run_folder, *self._command(run_folder)],
                cwd=run_folder,
                env=installation.environment(),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
                start_new_session=True,
            )
        except BaseException:
            shutil.rmtree(run_folder, ignore_errors=True)
            raise
        self._log_reader = threading.Thread(target=self._read_log, daemon=True)
        self._log_reader.start()

    def _command(self, run_folder: Path) -> list[str]:
        bracketed = f"[{self._host}]" if ":" in self._host else self._host
        # Pinned memory and GPU metrics are left on only where one of Triton's own GPU backends runs a graph.
        stock = any(placement.config == STOCK_CONFIG for placement in self.placements.values())
        return [
            str(self.triton.binary),
            f"--model-repository={run_folder / 'models'}",
            "--disable-auto-complete-config",
            f"--backend-directory={self.triton.backend_directory(run_folder)}",
            f"--backend-config=python,shm-region-prefix-name={run_folder.name}",
            f"--http-address={self._host}",
            f"--grpc-address={bracketed}",
            f"--metrics-address={self._host}",
            *(f"--{protocol}-port={port}" for protocol, port in self.ports.items()),
            *([] if stock else ["--allow-gpu-metrics=false", "--pinned-memory-pool-byte-size=0"]),
            "--exit-timeout-secs=5",
            f"--log-info={str(self._verbose).lower()}",
        ]

    def _read_log(self) -> None:
        assert self._keeper.stdout
        for line in map(str.rstrip, self._keeper.stdout):
            notable = line and not _NO_GPU_NOTICE.search(line)
            if notable and not self._ready and re.match(r"E\d{4} |.*\berror\b", line):
                self._errors.append(_LOG_PREFIX.sub("", line).strip('"').partition("\\n")[0])
            if self._verbose or (notable and self._ready):
                self._log(line)

    def _answers_ready(self) -> bool:
        try:
            with closing(http.client.HTTPConnection(self._local_host, self.ports["http"], timeout=2)) as connection:
                connection.request("GET", "/v2/health/ready")
                return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False

    def _stop(self) -> None:
        assert self._keeper.stdin
        self._ready = False
        self._keeper.stdin.close()
        self._keeper.wait()


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
