"""Measures how fast a device really gets through its queue, compared with the cost models' predictions."""

import math
from dataclasses import dataclass, field

# Latency errors are learned separately for queues of 0, 1, 2-3, 4-7, 8-15, and 16 or more requests.
_QUEUE_BUCKETS = 6
_LEARNING_RATE = 0.15
# Of one request's error, as a logarithm, so that an outlier does little.
_MAX_LOG_ERROR = 0.3


@dataclass
class ServiceRate:
    """A moving average of how much work a device completes in how much time.

    The cost models predict each request as if it ran alone. The slowdown is the real seconds that one second of such
    work takes. Batching, overlapping calls and further GPUs bring it below 1. A CPU that is busy with other programs
    brings it above 1.
    """

    updated_at: float = 0
    # Exponentially decayed sums over the recent times when there was a queue.
    elapsed_seconds: float = 0
    completed_work: float = 0
    work_saved_by_batching: float = 0
    # A prior: this much work at a slowdown of 1 is added to the sums. Work is completed in lumps, and without the
    # prior one lump would swing the average while the sums are small.
    prior_work: float = 1
    # The logarithm of real over predicted latency, by the length of the queue that a request joined.
    log_errors: list[float] = field(default_factory=lambda: [0.0] * _QUEUE_BUCKETS)

    @property
    def expected_slowdown(self) -> float:
        """The slowdown as it has been measured. Latencies that are shown to callers use this."""
        return (self.elapsed_seconds + self.prior_work) / (self.completed_work + self.prior_work)

    @property
    def safe_slowdown(self) -> float:
        """The slowdown if nothing could be batched. Admission uses it, as the next requests may all differ in size."""
        unbatched_work = max(0, self.completed_work - self.work_saved_by_batching)
        return (self.elapsed_seconds + self.prior_work) / (unbatched_work + self.prior_work)

    def correct_latency(self, predicted: float, position: int) -> float:
        """Corrects a prediction for what it leaves out: the hops between stages, and sharing the device."""
        return predicted * math.exp(self.log_errors[_queue_bucket(position)])

    def record_latency(self, predicted: float, position: int, real: float) -> None:
        """Learns from a request that has ended. `predicted` is its latency before `correct_latency`."""
        error = math.log(max(real, 1e-6) / max(self.correct_latency(predicted, position), 1e-6))
        self.log_errors[_queue_bucket(position)] += _LEARNING_RATE * min(_MAX_LOG_ERROR, max(-_MAX_LOG_ERROR, error))

    def update(self, now: float, requests: int, mean_work: float, completed: float = 0, saved: float = 0) -> None:
        """Adds the time since the last update. Call it whenever the queue changes, with the queue as it was before."""
        elapsed = now - self.updated_at
        self.updated_at = now
        if requests == 0 or (requests == 1 and self.expected_slowdown <= 1):
            # A lone request can't show what batching or overlapping gains.
            return
        if requests == 1:
            # The cost models learn how slow a lone request is, so here it counts as on time. A high slowdown then
            # returns to 1 once the queue has gone.
            elapsed = completed
        decay = math.exp(-elapsed / max(3, 8 * mean_work))
        self.elapsed_seconds = decay * self.elapsed_seconds + elapsed
        self.completed_work = decay * self.completed_work + completed
        self.work_saved_by_batching = decay * self.work_saved_by_batching + saved
        self.prior_work = max(mean_work - self.completed_work / 4, mean_work / 10, 1e-3)


def _queue_bucket(position: int) -> int:
    return min(position.bit_length(), _QUEUE_BUCKETS - 1)
