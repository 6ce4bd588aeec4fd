"""Collects a stage's counts in memory, and adds them to the shared state a few times a second."""

import threading
import time
from collections import Counter, defaultdict

from ..state.counter_table import CounterKey, CounterName, Timings
from ..state.shared_state import SharedState


class Counters:
    """One process's counts for one pipeline. Any thread may add to them, without waiting for the database."""

    def __init__(self, state: SharedState, pipeline: str) -> None:
        self._state = state
        self._pipeline = pipeline
        self._lock = threading.Lock()
        self._amounts: dict[CounterKey, float] = defaultdict(float)
        self._timings: list[Timings] = []
        # Both by graph.
        self._calls_in_flight: Counter[str] = Counter()
        self._busy_since: dict[str, float] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._busy_since)

    def add(self, name: CounterName, *labels: str | int, amount: float = 1) -> None:
        with self._lock:
            self._amounts[CounterKey(self._pipeline, name, tuple(map(str, labels)))] += amount

    def add_timings(self, timings: Timings) -> None:
        with self._lock:
            self._timings.append(timings)

    def start_call(self, graph: str) -> None:
        """The graph counts as busy until `end_call`. Calls that overlap count once."""
        with self._lock:
            self._calls_in_flight[graph] += 1
            self._busy_since.setdefault(graph, time.monotonic())

    def end_call(self, graph: str) -> None:
        with self._lock:
            self._calls_in_flight[graph] -= 1
            if not self._calls_in_flight[graph]:
                self._count_busy_time(graph)
                del self._busy_since[graph]

    def flush(self) -> None:
        """Adds all that has been counted to the shared state, with the time so far of the calls that are running."""
        with self._lock:
            for graph in self._busy_since:
                self._count_busy_time(graph)
            amounts, self._amounts = self._amounts, defaultdict(float)
            timings, self._timings = self._timings, []
        if amounts or timings:
            with self._state.transaction():
                self._state.counters.add(amounts)
                self._state.counters.add_timings(self._pipeline, timings)

    def _count_busy_time(self, graph: str) -> None:
        now = time.monotonic()
        self._amounts[CounterKey(self._pipeline, "device_busy_seconds", (graph,))] += now - self._busy_since[graph]
        self._busy_since[graph] = now
