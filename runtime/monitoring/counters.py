"""A stage's counts, gathered in memory and added to the ledger a few times a second."""

import json
import threading
import time
from collections import Counter, defaultdict

from ..state.database import SharedState

_KEPT_TIMINGS = 4096

# By pipeline, name and label. Several labels are joined by commas.
Counts = dict[tuple[str, str, str], float]


class Counters:
    def __init__(self, ledger: SharedState, pipeline: str) -> None:
        self._ledger, self._pipeline = ledger, pipeline
        self._lock = threading.Lock()
        self._counts: dict[tuple[str, str], float] = defaultdict(float)
        self._timings: list[dict[str, float]] = []
        self._calls: Counter[str] = Counter()
        self._busy_since: dict[str, float] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._busy_since)

    def add(self, name: str, label: object = "", amount: float = 1) -> None:
        with self._lock:
            self._counts[name, str(label)] += amount

    def add_timings(self, timings: dict[str, float]) -> None:
        with self._lock:
            self._timings.append(timings)

    def start_call(self, graph: str) -> None:
        """The graph counts as busy until `end_call`. Calls that overlap count once."""
        with self._lock:
            self._calls[graph] += 1
            self._busy_since.setdefault(graph, time.monotonic())

    def end_call(self, graph: str) -> None:
        with self._lock:
            self._calls[graph] -= 1
            if not self._calls[graph]:
                self._counts["device_busy_seconds", graph] += time.monotonic() - self._busy_since.pop(graph)

    def flush(self) -> None:
        with self._lock:
            now = time.monotonic()
            for graph, since in self._busy_since.items():
                self._counts["device_busy_seconds", graph] += now - since
                self._busy_since[graph] = now
            counts, self._counts = self._counts, defaultdict(float)
            timings, self._timings = self._timings, []
        if not counts and not timings:
            return
        with self._ledger.writing():
            for (name, label), amount in counts.items():
                self._ledger.write(
                    "INSERT INTO counts VALUES (?, ?, ?, ?) "
                    "ON CONFLICT (pipeline, name, label) DO UPDATE SET value = value + excluded.value",
                    *(self._pipeline, name, label, amount),
                )
            for seconds in timings:
                self._ledger.write("INSERT INTO timings VALUES (NULL, ?, ?)", self._pipeline, json.dumps(seconds))
            if timings:
                self._ledger.write("DELETE FROM timings WHERE id <= (SELECT max(id) FROM timings) - ?", _KEPT_TIMINGS)


def read_counts(ledger: SharedState) -> Counts:
    rows = ledger.read(["pipeline", "name", "label", "value"], "counts")
    return {(pipeline, name, label): value for pipeline, name, label, value in rows}
