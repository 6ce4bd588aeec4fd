"""One run of the `tritonserver` binary, from its start to its end."""

import http.client
import json
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Collection
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import psutil

from ...client.errors import SdtritonError
from ...export.target import Report
from ...hardware import gpus
from ...model_repository import TEMPLATES
from ...runtime.run_folder import CONTROL_KEY_VARIABLE, REPOSITORY_LINK, RUN_FOLDER_VARIABLE
from ...runtime.scheduling.controls import hearing_of_load_failure
from ...runtime.scheduling.ledger import Ledger
from . import installation, keeper
from .ports import Listener

_SERVER_MODEL = "_server"
# No request can carry this header, since neither protocol allows a line break in one.
_CLOSED_API = "model-repository,shared-memory,logging,trace:closed by ops serve=no\nkey"
# What Triton says on any machine without a GPU.
_NO_GPU_NOTICE = re.compile(
    r"CUDA driver|pinned (system )?memory|CUDA memory pool|number of CUDA devices|CudaDriverHelper"
)
_LOG_PREFIX = re.compile(r"^[IWE]\d{4} [\d:.]+ \d+ \S+\] ")


class TritonProcess:
    """Put models in `models`, then `start`. Whatever happens, call `stop`."""

    def __init__(self, triton: installation.Triton, listener: Listener, log: Report, verbose: bool) -> None:
        self._triton, self._listener, self._log, self._verbose = triton, listener, log, verbose
        # Triton passes its paths through a shell unquoted, so it sees only links in a plainly named folder.
        plain = re.fullmatch(r"[\w/.-]+", tempfile.gettempdir(), re.ASCII)
        self._folder = Path(tempfile.mkdtemp(prefix="sdtriton-", dir=None if plain else "/tmp"))
        self.models = self._folder / "models"
        self.ledger = Ledger(self._folder)
        self._key = secrets.token_hex()
        self._keeper: subprocess.Popen[str] | None = None
        # Each with the model that it runs, or else its own name.
        self._watched: dict[psutil.Process, str] = {}
        self._ready = False
        self._errors: deque[str] = deque(maxlen=200)

    @property
    def processes(self) -> list[psutil.Process]:
        return list(self._watched)

    @property
    def is_serving(self) -> bool:
        return self._ready and not self.find_dead()

    def start(self, repository: Path, has_gpu: bool) -> None:
        """Returns once every model is loaded."""
        (self._folder / REPOSITORY_LINK).symlink_to(repository)
        shutil.copytree(TEMPLATES / "server", self.models / _SERVER_MODEL)
        self._keeper = subprocess.Popen(
            [sys.executable, "-I", keeper.__file__, self._folder, *self._command(has_gpu)],
            cwd=self._folder,
            env={**installation.environment(), RUN_FOLDER_VARIABLE: str(self._folder), CONTROL_KEY_VARIABLE: self._key},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        )
        log_reader = threading.Thread(target=self._read_log, daemon=True)
        log_reader.start()
        while not self._answers_ready():
            if self._keeper.poll() is not None:
                log_reader.join(5)
                cause = self._errors[0][:300] if self._errors else f"exit status {self._keeper.returncode}"
                raise SdtritonError(f"Triton could not start: {cause}\n`ops serve --verbose` shows its whole log.")
            time.sleep(0.1)
        parent = psutil.Process(self._keeper.pid)
        self._watched = {parent: "Triton's parent", **dict.fromkeys(parent.children(), "Triton")}
        self._watch([path.name for path in self.models.iterdir()])
        self._ready = True

    def find_dead(self) -> str | None:
        """Triton itself stays "ready" when a model's process dies, and that model's requests hang."""
        return next((name for process, name in self._watched.items() if not _is_alive(process)), None)

    def load(self, model: str) -> None:
        with hearing_of_load_failure(self.ledger, model):
            self.call(_SERVER_MODEL, key=self._key, action="load", model=model)
            self._watch([model])

    def unload(self, models: Collection[str]) -> None:
        """Returns once their processes have ended, which Triton puts off while any request may still need them."""
        leaving = [process for process, name in self._watched.items() if name in models]
        self._watched = {process: name for process, name in self._watched.items() if name not in models}
        for model in models:
            self.call(_SERVER_MODEL, key=self._key, action="unload", model=model)
        psutil.wait_procs(leaving, timeout=60)
        for model in models:
            shutil.rmtree(self.models / model, ignore_errors=True)

    def call(self, name: str, /, **inputs: Any) -> None:
        try:
            status, body = self._request("POST", f"/v2/models/{name}/generate", json.dumps(inputs))
        except (OSError, http.client.HTTPException) as error:
            raise SdtritonError("Triton ended meanwhile; see the server's log") from error
        if status != 200:
            raise SdtritonError(json.loads(body)["error"].partition("\n")[0][:300])

    def stop(self, at_once: bool = False) -> None:
        self._ready = False
        if self._keeper:
            assert self._keeper.stdin
            # The keeper tidies up, unless it is what died.
            if at_once or self._keeper.poll() is not None:
                for process in self.processes[1:]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
            self._keeper.stdin.close()
            self._keeper.wait()
        keeper.remove_leavings(self._folder)

    def _command(self, has_gpu: bool) -> list[str]:
        listener = self._listener
        return [
            str(self._triton.binary),
            f"--model-repository={self.models}",
            "--disable-auto-complete-config",
            "--model-control-mode=explicit",
            "--load-model=*",
            f"--http-restricted-api={_CLOSED_API}",
            f"--grpc-restricted-protocol={_CLOSED_API}",
            # Otherwise the whole server is "not ready" while a reload's models load. At the start no port is open.
            "--strict-readiness=false",
            f"--backend-directory={self._triton.backend_directory(self._folder)}",
            f"--backend-config=python,shm-region-prefix-name={self._folder.name}",
            f"--http-address={listener.host}",
            f"--grpc-address={listener.bracketed_host}",
            f"--metrics-address={listener.host}",
            *(f"--{protocol}-port={port}" for protocol, port in listener.ports.items()),
            f"--allow-gpu-metrics={str(has_gpu and not self._triton.embedded).lower()}",
            # No tensor of Triton's own is on a GPU. A pool there would cost it a CUDA context beside the worker's.
            "--pinned-memory-pool-byte-size=0",
            *(f"--cuda-memory-pool-byte-size={index}:0" for index in range(len(gpus.find_gpus().devices))),
            "--exit-timeout-secs=5",
            f"--log-info={str(self._verbose).lower()}",
        ]

    def _watch(self, models: list[str]) -> None:
        found = {}
        with suppress(psutil.NoSuchProcess):
            for process in self.processes[0].children(recursive=True):
                with suppress(psutil.Error):
                    command = " ".join(process.cmdline())
                    if model := next((model for model in models if f"{self.models / model}/" in command), None):
                        found[process] = model
        # A new dict, since another thread may be reading the old.
        self._watched = self._watched | found

    def _read_log(self) -> None:
        assert self._keeper and self._keeper.stdout
        for line in map(str.rstrip, self._keeper.stdout):
            notable = line and not _NO_GPU_NOTICE.search(line)
            if notable and not self._ready and re.match(r"E\d{4} |.*\berror\b", line):
                self._errors.append(_LOG_PREFIX.sub("", line).strip('"').partition("\\n")[0])
            if self._verbose or (notable and self._ready):
                self._log(line)

    def _answers_ready(self) -> bool:
        try:
            return self._request("GET", "/v2/health/ready", timeout=2)[0] == 200
        except (OSError, http.client.HTTPException):
            return False

    def _request(self, method: str, path: str, body: str = "", timeout: float | None = None) -> tuple[int, bytes]:
        address = self._listener.url("http").removeprefix("http://")
        with closing(http.client.HTTPConnection(address, timeout=timeout)) as connection:
            connection.request(method, path, body)
            response = connection.getresponse()
            return response.status, response.read()


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
