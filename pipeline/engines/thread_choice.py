"""Chooses whether a call on the CPU gets a thread for every core, or leaves cores to the calls that overlap it."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

# For this long after two calls overlapped, the next is likely to as well.
_OVERLAP_SECONDS = 0.05
_TRIES_OF_EACH = 2
_CALLS_BETWEEN_TRIES = 50


@dataclass
class _Timings:
    """What has been measured of one graph, at inputs of about one size."""

    calls: int = 0
    # A moving average of the seconds for one input element, by whether the call used few threads.
    seconds: dict[bool, float] = field(default_factory=dict)

    def add(self, used_few: bool, seconds: float) -> None:
        average = self.seconds.get(used_few, seconds)
        # A fast time counts for more, since a slow one may have had other causes.
        weight = 0.5 if seconds < average else 0.1
        self.seconds[used_few] = average + weight * (seconds - average)
        self.calls += 1

    def should_use_few(self) -> bool:
        if self.calls < 2 * _TRIES_OF_EACH:
            return self.calls % 2 == 1
        few_is_faster = self.seconds.get(True, 0) < self.seconds.get(False, 0)
        if self.calls % _CALLS_BETWEEN_TRIES == 0:
            # Now and then the slower is tried again.
            return not few_is_faster
        return few_is_faster


class ThreadChoice:
    """Calls that overlap use few threads each. A lone call uses whichever has been faster at its size.

    That can be few as well, since waking threads may cost more than they save.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._calls_in_flight = 0
        self._overlapped_at = -float("inf")
        self._timings: dict[tuple[str, int], _Timings] = defaultdict(_Timings)

    @contextmanager
    def wants_few(self, graph: str, elements: int) -> Iterator[bool]:
        """Goes around a call whose input has this many elements. Yields whether it should use few threads."""
        with self._lock:
            self._calls_in_flight += 1
            timings = self._timings[graph, elements.bit_length()]
            overlapped_at_start = self._calls_overlap()
            use_few = overlapped_at_start or timings.should_use_few()
        start = self._clock()
        try:
            yield use_few
        finally:
            with self._lock:
                if not (self._calls_overlap() or overlapped_at_start):
                    timings.add(use_few, (self._clock() - start) / elements)
                self._calls_in_flight -= 1

    def _calls_overlap(self) -> bool:
        if self._calls_in_flight > 1:
            self._overlapped_at = self._clock()
        return self._clock() < self._overlapped_at + _OVERLAP_SECONDS
