"""Predicts the latency at a request rate, by simulating a queue with Poisson arrivals."""

import heapq
import math
from statistics import fmean
from typing import NamedTuple

import numpy as np

# A device's speed varies. Up to this share of its capacity, the queue still clears after a slow period.
MAX_UTILISATION = 0.85
_SIMULATED_ARRIVALS = 5000
_BISECTION_STEPS = 12


class Goal(NamedTuple):
    """The traffic that a device must serve."""

    # In requests per minute.
    rate: float
    # The limit on the 95th percentile of latency, in seconds.
    p95: float


class Performance(NamedTuple):
    """How fast a device is with some settings."""

    # Each sample's latency on an idle server, in seconds.
    idle_latencies: list[float]
    # The throughput with a full queue, in images per minute.
    # Batching and overlapping calls can make it higher than the idle latencies suggest.
    capacity: float

    def scaled(self, time_factor: float) -> "Performance":
        """Returns the performance if every image took `time_factor` times as long."""
        return Performance([seconds * time_factor for seconds in self.idle_latencies], self.capacity / time_factor)


def predict_p95(performance: Performance, rate: float, devices: int = 1) -> float:
    """Returns the p95 latency at `rate` requests per minute, or infinity if the queue would grow without end.

    Each request goes to the device that is free first.
    """
    if rate >= devices * performance.capacity:
        return math.inf
    random = np.random.default_rng(0)
    idle_latencies = random.choice(performance.idle_latencies, _SIMULATED_ARRIVALS)
    # A request's service time is how long it holds up the queue. On average, that is the inverse of the capacity.
    service_times = idle_latencies * 60 / performance.capacity / fmean(performance.idle_latencies)
    arrivals = random.exponential(60 / rate, _SIMULATED_ARRIVALS).cumsum()

    device_free_at = [0.0] * min(devices, _SIMULATED_ARRIVALS)
    latencies = []
    requests = zip(arrivals.tolist(), idle_latencies.tolist(), service_times.tolist(), strict=True)
    for arrival, idle_latency, service_time in requests:
        start = max(arrival, device_free_at[0])
        heapq.heapreplace(device_free_at, start + service_time)
        latencies.append(start - arrival + max(idle_latency, service_time))
    return float(np.percentile(latencies, 95))


def meets_goal(performance: Performance, goal: Goal, devices: int = 1) -> bool:
    """Predicts whether the devices would serve the rate within the p95 limit, with capacity to spare."""
    has_headroom = goal.rate <= MAX_UTILISATION * devices * performance.capacity
    return has_headroom and predict_p95(performance, goal.rate, devices) <= goal.p95


def devices_needed(performance: Performance, goal: Goal) -> int | None:
    """Returns the fewest devices that meet the goal, or None if an image is too slow even with a device to itself."""
    fewest = max(1, math.ceil(goal.rate / (MAX_UTILISATION * performance.capacity)))
    # With this many, no simulated request waits.
    most = fewest + _SIMULATED_ARRIVALS
    if not meets_goal(performance, goal, most):
        return None
    return next(devices for devices in range(fewest, most + 1) if meets_goal(performance, goal, devices))


def max_time_factor(performance: Performance, goal: Goal) -> float:
    """Returns the largest share of an image's present time, up to 1, with which one device would meet the goal."""
    low, high = 0.0, 1.0
    for _ in range(_BISECTION_STEPS):
        middle = (low + high) / 2
        if meets_goal(performance.scaled(middle), goal):
            low = middle
        else:
            high = middle
    return low
