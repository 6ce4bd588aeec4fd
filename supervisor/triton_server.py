"""Keeps Triton serving a repository: checks it first, restarts it if a process dies or hangs, and drains it."""

import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from ..client.errors import Reason, SdtritonError
from ..client.fields import DEFAULT_MAX_WAIT
from ..client.reporting import Report
from ..model_repository.repository import find_version, open_pipeline, open_repository, pipeline_names
from ..model_repository.stored_versions import StoredVersion, mark_in_use
from ..pipeline.spec.sharing import scratch_bytes
from ..runtime.numpy_check import require_numpy_1
from ..runtime.state.cost_estimates import CostEstimates, SavedCalibrations
from ..runtime.state.shared_state import SharedState
from . import installation
from .memory import fit_host_memory, require_gpu_memory
from .pipelines import LoadedPipelines
from .placement import place
from .ports import TritonPorts, claim_ports
from .served_models import ServedPipeline
from .serving_record import ServingRecord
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
        record: ServingRecord | None = None,
    ) -> None:
        """`only` names the one pipeline to start with. `record` is kept up to date, and may name the first versions."""
        require_numpy_1()
        self._repository, self._log, self._verbose = repository, log, verbose
        self._allow_cpu, self._max_wait = allow_cpu, max_wait
        self._record = record
        if record and record.left_by_crash is not None:
            versions = self._find_again(record.left_by_crash)
        else:
            versions = [each for each in self._current_versions() if only in (None, each.manifest.name)]
        manifests = [each.manifest for each in versions]
        self.triton = installation.find_triton()
        self.first_pipelines = self._place(versions, log)
        require_gpu_memory(self.first_pipelines)
        for warning in filter(None, [self.triton.note, check_shared_memory(manifests)]):
            log(f"Warning: {warning}.")
        self._ports = TritonPorts(host, claim_ports(host, ports))
        self.url = self._ports.url
        self._unloaded: set[str] = set()
        self._restarts = 0
        # By pipeline and version. Each keeps exports from deleting what a restart would need.
        self._marks: dict[tuple[str, int], ExitStack] = {}
        # One restart, reload or unload at a time.
        self._changing = threading.Lock()

    @property
    def processes(self) -> list[psutil.Process]:
        return self._process.processes

    def __enter__(self) -> "TritonServer":
        try:
            self._start(self.first_pipelines, SavedCalibrations({}, {}))
        except BaseException:
            self._unmark_all_but({})
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.stop()
        self._unmark_all_but({})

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
                titles = "; ".join(each.title for each in self._pipelines.served.values())
                self._log(f"Ready again. Serving {titles or 'no pipeline'}")

    def drain(self, gateway_is_busy: Callable[[], bool]) -> None:
        """Rejects new requests, and returns once the admitted ones, and those open in the gateway, are answered."""
        if self._process.is_serving:
            self._process.state.status.set_phase("draining")
            self._pipelines.wait_for_requests(
                lambda line: self._log(f"{line}; interrupt again to stop at once"), more_will_come=gateway_is_busy
            )

    def reload(self, name: str | None, report: Report) -> None:
        """Loads the named pipeline again. With no name, it loads each that is new or has changed, unless unloaded."""
        with self._changing_pipelines():
            if name:
                wanted = [open_pipeline(self._repository, name)]
            else:
                changed = filter(self._is_not_served, self._current_versions())
                wanted = [each for each in changed if each.manifest.name not in self._unloaded]
            if not wanted:
                report("Nothing has changed; --name reloads a pipeline regardless")
            self._load(wanted, report)

    def follow(self, name: str, report: Report) -> None:
        """Changes to the pipeline's current version, if it is serving another. It loads no pipeline that it lacks."""
        with self._changing_pipelines():
            if name not in self._pipelines.served:
                return report(f"The server is not serving {name}; `ops deploy reload --name {name}` loads it")
            version = open_pipeline(self._repository, name)
            if version.number == self._pipelines.served[name].manifest.version:
                return report(f"The server is already serving {self._pipelines.served[name].title}")
            self._load([version], report)

    def unload(self, name: str, report: Report) -> None:
        with self._changing_pipelines():
            if name not in self._pipelines.served:
                names = ", ".join(self._pipelines.served) or "none"
                raise SdtritonError(f"The server has no pipeline named {name}; it has: {names}")
            self._unloaded.add(name)
            self._pipelines.unload(name, report)
            report(f"Unloaded {name}; `ops deploy reload --name {name}` brings it back")

    def release(self, name: str, report: Report) -> None:
        """Unloads a pipeline that is about to be deleted, if it has it. A later one of that name counts as new."""
        with self._changing_pipelines():
            if name in self._pipelines.served:
                self._unloaded.add(name)
                self._pipelines.unload(name, report)
                report(f"Unloaded {name}")
            self._unloaded.discard(name)

    @contextmanager
    def _changing_pipelines(self) -> Iterator[None]:
        with self._changing:
            try:
                yield
            finally:
                self._note_served()

    def _load(self, versions: list[StoredVersion], report: Report) -> None:
        if versions and (warning := check_shared_memory([each.manifest for each in versions])):
            report(f"Warning: {warning}.")
        for pipeline in self._place(versions, report):
            name = pipeline.manifest.name
            old = self._pipelines.served.get(name)
            self._mark(pipeline)
            self._pipelines.load(pipeline, report)
            self._unloaded.discard(name)
            if old and old.manifest.version <= pipeline.manifest.version:
                report(f"Serving the new {pipeline.title}")
            else:
                report(f"Serving {pipeline.title}")

    def _is_not_served(self, version: StoredVersion) -> bool:
        served = self._pipelines.served.get(version.manifest.name)
        return not served or served.manifest != version.manifest

    def _current_versions(self) -> list[StoredVersion]:
        return [StoredVersion(manifest, self._repository) for manifest in open_repository(self._repository)]

    def _served_numbers(self) -> dict[str, int]:
        served = self._pipelines.served
        return {name: each.manifest.version for name, each in served.items() if name not in self._unloaded}

    def _find_again(self, numbers: dict[str, int]) -> list[StoredVersion]:
        """Finds the versions that were being served. Only someone's own hand can have deleted or damaged one."""
        versions = []
        for name, number in numbers.items():
            version = find_version(self._repository, name, number)
            if not version and name in pipeline_names(self._repository):
                version = open_pipeline(self._repository, name)
                self._log(f"Warning: version {number} of {name} is gone or damaged, so {version.number} is served.")
            if version:
                versions.append(version)
            else:
                self._log(f"Warning: {name} is gone from the repository, so it is not served.")
        return versions

    def _mark(self, pipeline: ServedPipeline) -> None:
        key = pipeline.manifest.name, pipeline.manifest.version
        with self._marks.get(key, ExitStack()):
            self._marks[key] = mark_in_use(pipeline.folder, pipeline.manifest.name)

    def _unmark_all_but(self, numbers: dict[str, int]) -> None:
        for key in self._marks.keys() - numbers.items():
            self._marks.pop(key).close()

    def _note_served(self) -> None:
        self._unmark_all_but(self._served_numbers())
        if self._record:
            self._record.write(self._served_numbers())

    def _place(self, versions: list[StoredVersion], warn: Report) -> list[ServedPipeline]:
        """Chooses each pipeline's devices, and limits that fit this machine's memory. They come in the order to load.

        That is by the size of their scratch buffers, since the later ones can then use the first one's.
        """
        placed = [
            ServedPipeline(manifest, place(manifest, folder, self._allow_cpu, warn), folder, self._repository)
            for manifest, folder in sorted(versions, key=lambda each: -scratch_bytes(each.manifest))
        ]
        return [fit_host_memory(each, warn) for each in placed]

    def _start(self, pipelines: list[ServedPipeline], calibrations: SavedCalibrations) -> None:
        for pipeline in pipelines:
            self._mark(pipeline)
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
        self._note_served()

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
            numbers = self._served_numbers()
            for delay in _RESTART_DELAYS:
                time.sleep(delay)
                try:
                    return self._start(self._place(self._find_again(numbers), self._log), calibrations)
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
