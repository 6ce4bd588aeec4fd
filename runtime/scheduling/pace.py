"""How fast the device gets through a queue."""

import math
from dataclasses import dataclass


@dataclass
class Pace:
    """Seconds on the clock for each second of work, where work is counted as if each request ran alone.

    Batches, overlapping calls and further GPUs take it below 1. A CPU that is busy with other things takes it above.
    """

    clock: float = 0
    # Sums over the recent past, while there was a queue. `saved` is the work that batches made unnecessary.
    elapsed: float = 0
    retired: float = 0
    saved: float = 0
    # One request's work. Work is retired in lumps, and this much at a pace of 1 keeps a lump from swaying the ratio.
    ballast: float = 1

    @property
    def likely(self) -> float:
        return (self.elapsed + self.ballast) / (self.retired + self.ballast)

    @property
    def safe(self) -> float:
        """As if nothing could be batched, since the next requests may all differ in size."""
        return (self.elapsed + self.ballast) / (max(0, self.retired - self.saved) + self.ballast)

    def advance(self, now: float, requests: int, mean_work: float, retired: float = 0, saved: float = 0) -> None:
        """Call it whenever the queue changes, with the queue as it has been since the last call."""
        elapsed, self.clock = now - self.clock, now
        # A lone request can't show what overlapping gains, but it can show that a slow spell is over.
        if requests > 1 or (requests == 1 and self.likely > 1):
            self.ballast = max(mean_work, 1e-3)
            kept = math.exp(-elapsed / max(3, 8 * mean_work))
            self.elapsed = kept * self.elapsed + elapsed
            self.retired = kept * self.retired + retired
            self.saved = kept * self.saved + saved
