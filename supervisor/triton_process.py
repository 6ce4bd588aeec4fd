"""One run of the `tritonserver` binary, from its start to its end."""

import json
import logging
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

from ..client.address import Address
from ..client.errors import SdtritonError
from ..client.reason_codes import parse_error
from ..client.reporting import Report
from ..client.transport import LOCAL_RECONNECT_SECONDS, grpc_options
from ..model_repository import TEMPLATES
from ..runtime.monitoring.heartbeat import BEAT_SECONDS, Heartbeat
from ..runtime.monitoring.request_log import parse_request_line
from ..runtime.state.run_folder import (
    CONTROL_KEY_VARIABLE,
    REPOSITORY_LINK,
    RUN_FOLDER_VARIABLE,
    TRITON_URL_VARIABLE,
    HostedStage,
    device_model_name,
)
from ..runtime.state.shared_state import SharedState
from . import installation, launcher
from .health_flag import HealthFlag
from .model_wrapper import forget_reports, read_load_failure, read_model_process, wrap_model
from .ports import TritonPorts
from .triton_command import triton_command
from .watchdog import Watchdog

# The model that publishes the metrics and loads other models: runtime/triton/server.py.
_SERVER_MODEL = "_server"
_TRITON = "Triton"
# What Triton logs on any machine without a GPU.
_NO_GPU_NOTICE = re.compile(
    r"CUDA driver|pinned (system )?memory|CUDA memory pool|number of CUDA devices|CudaDriverHelper"
)
_LOG_PREFIX = re.compile(r"^[IWE]\d{4} [\d:.]+ \d+ \S+\] ")

_request_log = logging.getLogger("sdtriton.requests")


class TritonProcess:
    """Write Triton's models into the folder `models`, and then call `start`. Whatever happens, call `stop`."""

    def __init__(self, triton: installation.Triton, ports: TritonPorts, log: Report, verbose: bool) -> None:
        self._triton = triton
        self._ports = ports
        self._log = log
        self._verbose = verbose
        self._run_folder = _make_run_folder()
        self.models = self._run_folder / "models"
        self.state = SharedState(self._run_folder)
        self._key = secrets.token_hex()
        self._launcher: subprocess.Popen[str] | None = None
        address = Address.parse(ports.url("grpc"))
        self._client = grpc.InferenceServerClient(address.target, channel_args=grpc_options(address))
        self._watchdog = Watchdog(self._run_folder)
        self._ready = False
        self._startup_errors: deque[str] = deque(maxlen=200)

    @property
    def processes(self) -> list[psutil.Process]:
        """The launcher, Triton itself, and then each model's process."""
        return self._watchdog.processes

    @property
    def is_serving(self) -> bool:
        return self._ready and not self.find_fault()

    def start(self, repository: Path, has_gpu: bool) -> None:
        """Returns once every model is loaded."""
        (self._run_folder / REPOSITORY_LINK).symlink_to(repository)
        shutil.copytree(TEMPLATES / "server", self.models / _SERVER_MODEL)
        wrap_model(self.models / _SERVER_MODEL)
        self._launcher = self._launch(has_gpu)
        self._wait_until_ready(self._launcher)
        # For the gateway to connect as well.
        time.sleep(3 * LOCAL_RECONNECT_SECONDS)
        parent = psutil.Process(self._launcher.pid)
        self._watchdog.add("Triton's parent", parent, beats=False)
        for triton in parent.children():
            self._watchdog.add(_TRITON, triton)
        for model_folder in self.models.iterdir():
            self._watch(model_folder.name)
        self._ready = True
        threading.Thread(target=self._keep_probing, name="probe", daemon=True).start()

    def find_fault(self) -> str | None:
        """Says which process has died or hung, as the start of a sentence, if any has."""
        return self._watchdog.find_fault()

    def load(self, model: str) -> None:
        # The server model's Python threads all stand still while it waits for Triton.
        with self._watchdog.excusing(_SERVER_MODEL):
            self._control("load", model)
        if cause := read_load_failure(self._run_folder, model):
            raise SdtritonError(cause)
        self._watch(model)

    def unload(self, models: Collection[str]) -> None:
        """Returns once their processes have ended, which Triton puts off while any request may still need them."""
        self._watchdog.remove(models)
        leaving = []
        for model in models:
            if reported := read_model_process(self._run_folder, model):
                with suppress(psutil.NoSuchProcess):
                    leaving.append(psutil.Process(reported.pid))
            forget_reports(self._run_folder, model)
        for model in models:
            self._control("unload", model)
        psutil.wait_procs(leaving, timeout=60)
        for model in models:
            shutil.rmtree(self.models / model, ignore_errors=True)

    def load_stage(self, stage: HostedStage) -> None:
        """Has a device's model, which must be loaded, take on a pipeline."""
        # Some versions of ONNX Runtime keep all of Python's threads waiting while they open a graph.
        with self._watchdog.excusing(device_model_name(stage.devices[stage.number])):
            self._control_stage("load", stage)

    def unload_stage(self, stage: HostedStage) -> None:
        """Returns once the graphs that no other pipeline has are freed."""
        self._control_stage("unload", stage)

    def calibrate(self, prepare_model: str) -> None:
        """Has a pipeline's first stage make its workers time their devices, and waits for that."""
        self._infer(prepare_model, {"prompt": np.array([[""]], object), "measure_only": np.array([[True]])})

    def stop(self, at_once: bool = False) -> None:
        """Stops Triton, and removes its files. With `at_once` its processes are killed, not asked to end."""
        self._ready = False
        processes = self.processes
        self._watchdog.stop()
        if self._launcher:
            assert self._launcher.stdin
            # The launcher stops them, unless it is what died.
            if at_once or self._launcher.poll() is not None:
                for process in processes[1:]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
            self._launcher.stdin.close()
            # It may be what was paused.
            self._launcher.send_signal(signal.SIGCONT)
            self._launcher.wait()
        self._client.close()
        launcher.remove_leftovers(self._run_folder)

    def _launch(self, has_gpu: bool) -> "subprocess.Popen[str]":
        command = triton_command(self._triton, self._run_folder, self.models, self._ports, has_gpu, self._verbose)
        return subprocess.Popen(
            [sys.executable, "-I", launcher.__file__, self._run_folder, *command],
            cwd=self._run_folder,
            env={
                **installation.environment(),
                RUN_FOLDER_VARIABLE: str(self._run_folder),
                CONTROL_KEY_VARIABLE: self._key,
                TRITON_URL_VARIABLE: self._ports.url("grpc"),
            },
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        )

    def _wait_until_ready(self, process: "subprocess.Popen[str]") -> None:
        log_reader = threading.Thread(target=self._read_log, daemon=True)
        log_reader.start()
        while True:
            # In this order: once Triton is ready, every load that failed has been reported.
            is_ready = self._answers_ready()
            cause = read_load_failure(self._run_folder)
            if not cause and process.poll() is not None:
                log_reader.join(5)
                cause = next(iter(self._startup_errors), f"exit status {process.returncode}")[:300]
            if cause:
                cause = self._with_real_paths(cause)
                raise SdtritonError(f"Triton could not start: {cause}\n`ops serve --verbose` shows its whole log.")
            if is_ready:
                return
            time.sleep(0.1)

    def _control(self, action: str, model: str) -> None:
        inputs = {"key": self._key, "action": action, "model": model}
        self._infer(_SERVER_MODEL, {name: np.array([text], object) for name, text in inputs.items()})

    def _control_stage(self, action: str, stage: HostedStage) -> None:
        inputs = {"key": self._key, "action": action, "model": json.dumps(stage)}
        model = device_model_name(stage.devices[stage.number])
        self._infer(model, {name: np.array([[text]], object) for name, text in inputs.items()})

    def _infer(self, model: str, inputs: dict[str, np.ndarray]) -> None:
        tensors = [
            grpc.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
            for name, array in inputs.items()
        ]
        try:
            self._client.infer(model, tensors)
        # The second is gRPC's error for a client that has been closed.
        except (InferenceServerException, ValueError) as error:
            if isinstance(error, ValueError) or not self._answers_ready():
                raise SdtritonError("Triton ended meanwhile; see the server's log") from error
            message = str(parse_error(error.message()) or error.message())
            raise SdtritonError(self._with_real_paths(message.partition("\n")[0][:300])) from error

    def _with_real_paths(self, message: str) -> str:
        """The models reach the repository through a link, whose path would mean nothing to the user."""
        link = self._run_folder / REPOSITORY_LINK
        return message.replace(str(link), str(link.resolve()))

    def _watch(self, model: str) -> None:
        """Has the watchdog watch a loaded model's process."""
        reported = read_model_process(self._run_folder, model)
        if reported is None:
            return
        health_flag = None
        try:
            health_flag = HealthFlag(reported.shared_memory_region, reported.control_offset)
        except ValueError as error:
            self._log(f"Warning: with this Triton, a pause of {model} will be taken for its death ({error}).")
        try:
            self._watchdog.add(model, psutil.Process(reported.pid), health_flag)
        except psutil.NoSuchProcess:
            raise SdtritonError(f"The process of {model} died; check for memory (dmesg)") from None

    def _keep_probing(self) -> None:
        """Triton has no heartbeat of its own, so each of its answers counts as one."""
        heartbeat = Heartbeat(self._run_folder, _TRITON)
        while self._ready:
            if self._answers_ready():
                heartbeat.beat()
            time.sleep(BEAT_SECONDS)

    def _read_log(self) -> None:
        """Passes on Triton's log. While it starts, its errors are kept instead, to explain a start that fails."""
        assert self._launcher and self._launcher.stdout
        for line in map(str.rstrip, self._launcher.stdout):
            if request := parse_request_line(line):
                _request_log.info("request", extra={"fields": {"route": "gRPC", **request}})
                continue
            is_notable = line and not _NO_GPU_NOTICE.search(line)
            if is_notable and not self._ready and re.match(r"E\d{4} |.*\berror\b", line):
                self._startup_errors.append(_LOG_PREFIX.sub("", line).strip('"').partition("\\n")[0])
            if self._verbose or (is_notable and self._ready):
                self._log(line)

    def _answers_ready(self) -> bool:
        try:
            return self._client.is_server_ready(client_timeout=5)
        except (InferenceServerException, ValueError):
            return False


def _make_run_folder() -> Path:
    """Triton passes its paths through a shell unquoted, so it is shown only links, in a plainly named folder."""
    parent = tempfile.gettempdir()
    if not re.fullmatch(r"[\w/.-]+", parent, re.ASCII):
        parent = "/tmp"
    return Path(tempfile.mkdtemp(prefix="sdtriton-", dir=parent))
