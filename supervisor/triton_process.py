"""One run of the `tritonserver` binary, from its start to its end."""

import re
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import tritonclient.grpc as grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from ..client.errors import SdtritonError
from ..client.reporting import Report
from ..client.transport import LOCAL_RECONNECT_SECONDS, Address, grpc_options
from ..hardware import gpus
from ..model_repository import TEMPLATES
from ..runtime.monitoring.heartbeat import BEAT_SECONDS, Heartbeat
from ..runtime.state.database import SharedState
from ..runtime.state.run_folder import CONTROL_KEY_VARIABLE, REPOSITORY_LINK, RUN_FOLDER_VARIABLE, TRITON_URL_VARIABLE
from . import installation, launcher
from .health_flag import HealthFlag
from .ports import Listener
from .watchdog import Watchdog

_SERVER_MODEL = "_server"
_TRITON = "Triton"
# No request can carry this header, since gRPC allows no line break in one.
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
        self.ledger = SharedState(self._folder)
        self._key = secrets.token_hex()
        self._launcher: subprocess.Popen[str] | None = None
        address = Address.parse(listener.url("grpc"))
        self._client = grpc.InferenceServerClient(address.target, channel_args=grpc_options(address))
        self._watchdog = Watchdog(self._folder)
        self._ready = False
        self._errors: deque[str] = deque(maxlen=200)

    @property
    def processes(self) -> list[psutil.Process]:
        return self._watchdog.processes

    @property
    def is_serving(self) -> bool:
        return self._ready and not self.find_fault()

    def start(self, repository: Path, has_gpu: bool) -> None:
        """Returns once every model is loaded."""
        (self._folder / REPOSITORY_LINK).symlink_to(repository)
        shutil.copytree(TEMPLATES / "server", self.models / _SERVER_MODEL)
        self._launcher = subprocess.Popen(
            [sys.executable, "-I", launcher.__file__, self._folder, *self._command(has_gpu)],
            cwd=self._folder,
            env={
                **installation.environment(),
                RUN_FOLDER_VARIABLE: str(self._folder),
                CONTROL_KEY_VARIABLE: self._key,
                TRITON_URL_VARIABLE: self._listener.url("grpc"),
            },
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        )
        log_reader = threading.Thread(target=self._read_log, daemon=True)
        log_reader.start()
        while True:
            is_ready, cause = self._answers_ready(), self._find_load_failure("*")
            if not cause and self._launcher.poll() is not None:
                log_reader.join(5)
                cause = self._errors[0][:300] if self._errors else f"exit status {self._launcher.returncode}"
            if cause:
                raise SdtritonError(f"Triton could not start: {cause}\n`ops serve --verbose` shows its whole log.")
            if is_ready:
                break
            time.sleep(0.1)
        # For the gateway to connect as well.
        time.sleep(3 * LOCAL_RECONNECT_SECONDS)
        parent = psutil.Process(self._launcher.pid)
        self._watchdog.add("Triton's parent", parent, beats=False)
        for triton in parent.children():
            self._watchdog.add(_TRITON, triton)
        self._watch([path.name for path in self.models.iterdir()])
        self._ready = True
        threading.Thread(target=self._keep_probing, name="probe", daemon=True).start()

    def find_fault(self) -> str | None:
        """Which process has died or hung, as the start of a sentence."""
        return self._watchdog.find_fault()

    def load(self, model: str) -> None:
        # Its Python threads all stand still while it waits for Triton.
        with self._watchdog.excusing(_SERVER_MODEL):
            self.call(_SERVER_MODEL, key=self._key, action="load", model=model)
        if cause := self._find_load_failure(model):
            (self._folder / f"{model}.failed").unlink()
            raise SdtritonError(cause)
        self._watch([model])

    def unload(self, models: Collection[str]) -> None:
        """Returns once their processes have ended, which Triton puts off while any request may still need them."""
        self._watchdog.remove(models)
        leaving = self._find_stubs(models).values()
        for model in models:
            self.call(_SERVER_MODEL, key=self._key, action="unload", model=model)
        psutil.wait_procs(leaving, timeout=60)
        for model in models:
            shutil.rmtree(self.models / model, ignore_errors=True)

    def call(self, name: str, /, **inputs: str | bool) -> None:
        tensors = []
        for key, value in inputs.items():
            cell = np.array([value], object if isinstance(value, str) else bool)
            array = cell if name == _SERVER_MODEL else cell[None]
            tensors.append(
                grpc.InferInput(key, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
            )
        try:
            self._client.infer(name, tensors)
        except (InferenceServerException, ValueError) as error:
            if isinstance(error, ValueError) or not self._answers_ready():
                raise SdtritonError("Triton ended meanwhile; see the server's log") from error
            raise SdtritonError(error.message().partition("\n")[0][:300]) from error

    def stop(self, at_once: bool = False) -> None:
        self._ready, processes = False, self.processes
        self._watchdog.stop()
        if self._launcher:
            assert self._launcher.stdin
            # The launcher tidies up, unless it is what died.
            if at_once or self._launcher.poll() is not None:
                for process in processes[1:]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
            self._launcher.stdin.close()
            # It may be what was paused.
            self._launcher.send_signal(signal.SIGCONT)
            self._launcher.wait()
        self._client.close()
        launcher.remove_leftovers(self._folder)

    def _command(self, has_gpu: bool) -> list[str]:
        listener = self._listener
        return [
            str(self._triton.binary),
            f"--model-repository={self.models}",
            "--disable-auto-complete-config",
            "--model-control-mode=explicit",
            "--load-model=*",
            # Its HTTP server has no limits, and serves any web page. The gateway answers on that port instead.
            "--allow-http=false",
            f"--grpc-restricted-protocol={_CLOSED_API}",
            # Otherwise the whole server is "not ready" while a reload's models load. At the start no port is open.
            "--strict-readiness=false",
            f"--backend-directory={self._triton.backend_directory(self._folder)}",
            f"--backend-config=python,shm-region-prefix-name={self._folder.name}",
            f"--grpc-address={listener.bracketed_host}",
            f"--metrics-address={listener.host}",
            *(f"--{protocol}-port={port}" for protocol, port in listener.ports.items()),
            f"--allow-gpu-metrics={str(has_gpu and not self._triton.embedded).lower()}",
            # No tensor of Triton's own is on a GPU. A pool there would cost it a CUDA context beside the worker's.
            "--pinned-memory-pool-byte-size=0",
            *(f"--cuda-memory-pool-byte-size={index}:0" for index in range(len(gpus.find_gpus().devices))),
            # Each request that it keeps for reuse holds on to the memory of its photos.
            "--grpc-infer-allocation-pool-size=0",
            "--exit-timeout-secs=5",
            f"--log-info={str(self._verbose).lower()}",
        ]

    def _watch(self, models: list[str]) -> None:
        for model, stub in self._find_stubs(models).items():
            health_flag = None
            try:
                health_flag = HealthFlag(stub.cmdline())
            except (ValueError, psutil.Error) as error:
                self._log(f"Warning: with this Triton, a pause of {model} will be taken for its death ({error}).")
            self._watchdog.add(model, stub, health_flag)

    def _find_stubs(self, models: Collection[str]) -> dict[str, psutil.Process]:
        """Triton's word for a Python model's process."""
        assert self._launcher
        found: dict[str, psutil.Process] = {}
        with suppress(psutil.NoSuchProcess):
            for triton in psutil.Process(self._launcher.pid).children():
                for process in triton.children():
                    with suppress(psutil.Error):
                        command = " ".join(process.cmdline())
                        found |= {model: process for model in models if f"{self.models / model}/" in command}
        return found

    def _find_load_failure(self, pattern: str) -> str | None:
        """As `model_repository/guarded` reports one."""
        for report in sorted(self._folder.glob(f"{pattern}.failed")):
            return report.read_text("utf-8").partition("\n")[0][:300]
        return None

    def _keep_probing(self) -> None:
        """Triton has no heartbeat of its own, so each of its answers counts as one."""
        heartbeat = Heartbeat(self._folder, _TRITON)
        while self._ready:
            if self._answers_ready():
                heartbeat.beat()
            time.sleep(BEAT_SECONDS)

    def _read_log(self) -> None:
        assert self._launcher and self._launcher.stdout
        for line in map(str.rstrip, self._launcher.stdout):
            notable = line and not _NO_GPU_NOTICE.search(line)
            if notable and not self._ready and re.match(r"E\d{4} |.*\berror\b", line):
                self._errors.append(_LOG_PREFIX.sub("", line).strip('"').partition("\\n")[0])
            if self._verbose or (notable and self._ready):
                self._log(line)

    def _answers_ready(self) -> bool:
        try:
            return self._client.is_server_ready(client_timeout=5)
        # The second is gRPC's for a client that has been closed.
        except (InferenceServerException, ValueError):
            return False
