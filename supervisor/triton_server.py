"""Keeps Triton serving a repository: checks it first, restarts it if a process dies or hangs, and drains it."""

import sqlite3
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from ..client.errors import Reason, SdtritonError
from ..client.fields import DEFAULT_MAX_WAIT
from ..client.reporting import Report
from ..model_repository.repository import open_repository
from ..pipeline.spec.manifest import Manifest
from ..runtime.numpy_check import require_numpy_1
from ..runtime.state.cost_estimates import CostEstimates, SavedCalibrations
from ..runtime.state.shared_state import SharedState
from . import installation
from .memory import fit_host_memory, require_gpu_memory
from .pipelines import LoadedPipelines
from .placement import place
from .ports import TritonPorts, claim_ports
from .served_models import ServedPipeline
from .shared_memory import check_shared_memory
from .triton_process import TritonProcess

_FREE_PORTS = {"grpc": 0, "metrics": 0}
_WATCH_SECONDS = 0.2
# The pauses before each try at a restart.
_RESTART_DELAYS = (0, 1, 2, 4, 8)


class TritonServer:
    """Serves a repository, from when the `with` block is entered until it is left."""

    def __init__(
        self,
        repository: Path,
        host: str = "127.0.0.1",
        ports: dict[str, int] = _FREE_PORTS,
        log: Report = lambda line: None,
        verbose: bool = False,
        allow_cpu: bool = False,
        max_wait: float = DEFAULT_MAX_WAIT,
        only: str | None = None,
    ) -> None:
        """`only` names the one pipeline to start with."""
        require_numpy_1()
        self._repository, self._log, self._verbose = repository, log, verbose
        self._allow_cpu, self._max_wait = allow_cpu, max_wait
        manifests = [manifest for manifest in open_repository(repository) if only in (None, manifest.name)]
        self.triton = installation.find_triton()
        self.first_pipelines = self._place(manifests, log)
        require_gpu_memory(self.first_pipelines)
        for warning in filter(None, [self.triton.note, check_shared_memory(manifests)]):
            log(f"Warning: {warning}.")
        self._ports = TritonPorts(host, claim_ports(host, ports))
        self.url = self._ports.url
        self._unloaded: set[str] = set()
        self._restarts = 0
        # One restart, reload or unload at a time.
        self._changing = threading.Lock()

    @property
    def processes(self) -> list[psutil.Process]:
        return self._process.processes

    def __enter__(self) -> "TritonServer":
        self._start(self.first_pipelines, SavedCalibrations({}, {}))
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.stop()

    def cost_estimates_of(self, name: str) -> CostEstimates:
        served = self._pipelines.served[name]
        return CostEstimates(self._process.state, served.as_served, served.placement.devices[0])

    def require_alive(self) -> None:
        """Raises if a process has died or hung. It is for a caller that doesn't `watch`."""
        if fault := self._process.find_fault():
            raise SdtritonError(f"{fault}; check for memory (dmesg), and try again")

    def watch(self) -> None:
        """Restarts Triton after each fault. It blocks until interrupted, or until Triton can't be restarted."""
        while True:
            time.sleep(_WATCH_SECONDS)
            if fault := self._process.find_fault():
                self._log(f"{fault}, so Triton is restarting; if this recurs, check for memory (dmesg)")
                self._restart()
                self._log("Ready again.")

    def drain(self, gateway_is_busy: Callable[[], bool]) -> None:
        """Rejects new requests, and returns once the admitted ones, and those open in the gateway, are answered."""
        if self._process.is_serving:
            self._process.state.status.set_phase("draining")
            self._pipelines.wait_for_requests(
                lambda line: self._log(f"{line}; interrupt again to stop at once"), more_will_come=gateway_is_busy
            )

    def reload(self, name: str | None, report: Report) -> None:
        """Loads the named pipeline again. With no name, it loads each that is new or has changed, unless unloaded."""
        with self._changing:
            manifests = open_repository(self._repository)
            served = {name: pipeline.manifest for name, pipeline in self._pipelines.served.items()}
            if name:
                wanted = [manifest for manifest in manifests if manifest.name == name]
                if not wanted:
                    names = ", ".join(manifest.name for manifest in manifests)
                    raise SdtritonError(f"The repository has no pipeline named {name}; it has: {names}")
            else:
                wanted = [new for new in manifests if new != served.get(new.name) and new.name not in self._unloaded]
            if not wanted:
                report("Nothing has changed; --name reloads a pipeline regardless")
            elif warning := check_shared_memory(wanted):
                report(f"Warning: {warning}.")
            for pipeline in self._place(wanted, report):
                self._pipelines.load(pipeline, report)
                self._unloaded.discard(pipeline.manifest.name)
                if pipeline.manifest.name in served:
                    report(f"Serving the new {pipeline.manifest.name}")
                else:
                    report(f"Serving the {pipeline.manifest.name}")

    def unload(self, name: str, report: Report) -> None:
        with self._changing:
            if name not in self._pipelines.served:
                names = ", ".join(self._pipelines.served) or "none"
                raise SdtritonError(f"The server has no pipeline named {name}; it has: {names}")
            self._unloaded.add(name)
            self._pipelines.unload(name, report)
            report(f"Unloaded {name}; `ops deploy reload --name {name}` brings it back")

    def _place(self, manifests: list[Manifest], warn: Report) -> list[ServedPipeline]:
        """Chooses each pipeline's devices, and limits that fit this machine's memory."""
        placed = [ServedPipeline(each, place(each, self._repository, self._allow_cpu, warn)) for each in manifests]
        return [fit_host_memory(each, warn) for each in placed]

    def _start(self, pipelines: list[ServedPipeline], calibrations: SavedCalibrations) -> None:
        self._process = process = TritonProcess(self.triton, self._ports, self._log, self._verbose)
        try:
            calibrations.restore(process.state)
            process.state.status.set_starting(self._max_wait, self._restarts)
            self._pipelines = LoadedPipelines(process, self._repository.resolve())
            self._pipelines.start(pipelines)
            process.state.status.set_started()
        except BaseException:
            process.stop()
            raise

    def _restart(self) -> None:
        """Restarts all of Triton, since only its end frees the callers of a model that has died."""
        state = self._process.state
        calibrations = SavedCalibrations.read(state)
        # On a thread, since a process that has hung may hold the shared state locked.
        telling = threading.Thread(target=_tell_callers_of_restart, args=(state,), daemon=True)
        telling.start()
        telling.join(1)
        self._process.stop(at_once=True)
        self._restarts += 1
        with self._changing:
            names = self._pipelines.served.keys() - self._unloaded
            for delay in _RESTART_DELAYS:
                time.sleep(delay)
                try:
                    manifests = [each for each in open_repository(self._repository) if each.name in names]
                    return self._start(self._place(manifests, self._log), calibrations)
                except (SdtritonError, OSError) as error:
                    if delay == _RESTART_DELAYS[-1]:
                        raise
                    self._log(f"{error}\nTrying again.")


def _tell_callers_of_restart(state: SharedState) -> None:
    # The folder is gone if it was Triton that died.
    with suppress(OSError, sqlite3.Error):
        state.status.set_phase("restarting")
        state.requests.stop_all(Reason.INTERRUPTED)
        # The stages that live answer their requests with that.
        time.sleep(0.3)
