"""Whether a call gets every core's thread, or leaves the cores to the calls that overlap it."""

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
class _Record:
    calls: int = 0
    # For an element of input, with all the threads and with few.
    seconds: list[float] = field(default_factory=lambda: [0.0, 0.0])


class ThreadChoice:
    """A lone call takes whichever has been quicker at its size: waking threads can cost more than they save."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._calls = 0
        self._overlapped_at = -float("inf")
        self._records: dict[tuple[str, int], _Record] = defaultdict(_Record)

    @contextmanager
    def wants_few(self, graph: str, elements: int) -> Iterator[bool]:
        with self._lock:
            self._calls += 1
            record, overlaps = self._records[graph, elements.bit_length()], self._overlaps()
            few = overlaps or self._choose(record)
        start = self._clock()
        try:
            yield few
        finally:
            with self._lock:
                if not (self._overlaps() or overlaps):
                    seconds, known = (self._clock() - start) / elements, record.seconds[few]
                    # Quick to believe good news, since only the good times are free of other causes.
                    record.seconds[few] = (
                        known + (0.5 if seconds < known else 0.1) * (seconds - known) if known else seconds
                    )
                    record.calls += 1
                self._calls -= 1

    def _overlaps(self) -> bool:
        if self._calls > 1:
            self._overlapped_at = self._clock()
        return self._clock() < self._overlapped_at + _OVERLAP_SECONDS

    def _choose(self, record: _Record) -> bool:
        if record.calls < 2 * _TRIES_OF_EACH:
            return record.calls % 2 == 1
        return (record.seconds[True] < record.seconds[False]) != (record.calls % _CALLS_BETWEEN_TRIES == 0)
