"""Watches one Triton's processes. Triton itself stays "ready" when one dies or hangs, and its requests never end."""

import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from ..runtime.monitoring.heartbeat import HANG_SECONDS, Heartbeat
from .health_flag import HealthFlag

_TICK_SECONDS = 0.2


@dataclass
class _Watched:
    process: psutil.Process
    heartbeat: Heartbeat | None
    health_flag: HealthFlag | None
    last_beat: int = 0
    # Counted in ticks, and not by the clock, so that no process is blamed when the whole machine was suspended.
    silent_seconds: float = 0


class Watchdog:
    """Finds processes that have died or stopped beating. A model's process goes by the model's name."""

    def __init__(self, run_folder: Path) -> None:
        self._run_folder = run_folder
        self._watched: dict[str, _Watched] = {}
        self._excused: str | None = None
        self._lock, self._stopping = threading.Lock(), threading.Event()
        threading.Thread(target=self._keep_ticking, name="watchdog", daemon=True).start()

    @property
    def processes(self) -> list[psutil.Process]:
        with self._lock:
            return [each.process for each in self._watched.values()]

    def add(
        self, name: str, process: psutil.Process, health_flag: HealthFlag | None = None, beats: bool = True
    ) -> None:
        heartbeat = None
        if beats:
            heartbeat = Heartbeat(self._run_folder, name)
        with self._lock:
            self._watched[name] = _Watched(process, heartbeat, health_flag)

    def remove(self, names: Collection[str]) -> None:
        with self._lock:
            removed = [self._watched.pop(name) for name in names if name in self._watched]
        for each in removed:
            if each.health_flag:
                each.health_flag.close()

    @contextmanager
    def excusing(self, name: str) -> Iterator[None]:
        """While the block lasts, that process need not beat."""
        self._excused = name
        try:
            yield
        finally:
            self._excused = None

    def find_fault(self) -> str | None:
        """Says which process has died or hung, as the start of a sentence, if any has."""
        with self._lock:
            watched = dict(self._watched)
        statuses = {name: _status_of(each.process) for name, each in watched.items()}
        for name, status in statuses.items():
            if status in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD):
                return f"The process of {name} died"
        if all(each.silent_seconds < HANG_SECONDS for each in watched.values()):
            return None
        # The others may only be waiting for this one.
        name = max(watched, key=lambda name: (statuses[name] == psutil.STATUS_STOPPED, watched[name].silent_seconds))
        return f"The process of {name} hung for {HANG_SECONDS} s"

    def stop(self) -> None:
        self._stopping.set()
        self.remove(list(self._watched))

    def _keep_ticking(self) -> None:
        while not self._stopping.wait(_TICK_SECONDS):
            with self._lock:
                for name, each in self._watched.items():
                    self._check(name, each)

    def _check(self, name: str, watched: _Watched) -> None:
        if watched.health_flag:
            watched.health_flag.set()
        if watched.heartbeat:
            beat = watched.heartbeat.read()
            if beat == watched.last_beat and name != self._excused:
                watched.silent_seconds += _TICK_SECONDS
            else:
                watched.silent_seconds = 0
            watched.last_beat = beat


def _status_of(process: psutil.Process) -> str:
    try:
        return process.status() if process.is_running() else psutil.STATUS_DEAD
    except psutil.NoSuchProcess:
        return psutil.STATUS_DEAD
    except OSError:
        # No file can be opened just now, which says nothing about that process.
        return psutil.STATUS_RUNNING
