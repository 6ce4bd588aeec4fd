"""How fast the device gets through a queue."""

import math
from dataclasses import dataclass, field

_QUEUE_CLASSES = 6


@dataclass
class ServiceRate:
    """Seconds on the clock for each second of work, where work is counted as if each request ran alone.

    Batches, overlapping calls and further GPUs take it below 1. A CPU that is busy with other things takes it above.
    """

    clock: float = 0
    # Sums over the recent past, while there was a queue. `saved` is the work that batches made unnecessary.
    elapsed: float = 0
    retired: float = 0
    saved: float = 0
    # Work is retired in lumps. While the sums are small, this much at a pace of 1 keeps a lump from swaying them.
    ballast: float = 1
    # The logarithm of real over forecast time, by the length of the queue that a request joined.
    shortfalls: list[float] = field(default_factory=lambda: [0.0] * _QUEUE_CLASSES)

    @property
    def likely(self) -> float:
        return (self.elapsed + self.ballast) / (self.retired + self.ballast)

    @property
    def safe(self) -> float:
        """As if nothing could be batched, since the next requests may all differ in size."""
        return (self.elapsed + self.ballast) / (max(0, self.retired - self.saved) + self.ballast)

    def correct(self, forecast: float, position: int) -> float:
        """For all that the sums leave out: the hops between stages, and the company that a request has once it runs."""
        return forecast * math.exp(self.shortfalls[_queue_class(position)])

    def learn_from(self, forecast: float, position: int, real: float) -> None:
        """`forecast` is the one before `correct`."""
        error = math.log(max(real, 1e-6) / max(self.correct(forecast, position), 1e-6))
        self.shortfalls[_queue_class(position)] += 0.15 * min(0.3, max(-0.3, error))

    def advance(self, now: float, requests: int, mean_work: float, retired: float = 0, saved: float = 0) -> None:
        """Call it whenever the queue changes, with the queue as it has been since the last call."""
        elapsed, self.clock = now - self.clock, now
        # A lone request can't show what overlapping gains, and `CostModel` learns its slowness.
        if requests > 1 or (requests == 1 and self.likely > 1):
            elapsed = elapsed if requests > 1 else retired
            kept = math.exp(-elapsed / max(3, 8 * mean_work))
            self.elapsed = kept * self.elapsed + elapsed
            self.retired = kept * self.retired + retired
            self.saved = kept * self.saved + saved
            self.ballast = max(mean_work - self.retired / 4, mean_work / 10, 1e-3)


def _queue_class(position: int) -> int:
    return min(position.bit_length(), _QUEUE_CLASSES - 1)
