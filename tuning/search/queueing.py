"""Foretells the latency at a rate, by simulating a queue of Poisson arrivals."""

import heapq
import math
from statistics import fmean
from typing import NamedTuple

import numpy as np

# A device's speed varies, and at this share of its capacity a slow spell still clears.
MOST_LOAD = 0.85
_ARRIVALS = 5000


class Goal(NamedTuple):
    a_minute: float
    p95: float


class Speed(NamedTuple):
    # Each sample's seconds on an idle server.
    alone: list[float]
    # Pictures a minute with a full queue, which batches and overlapping calls can take above what those suggest.
    capacity: float

    def scaled(self, factor: float) -> "Speed":
        return Speed([seconds * factor for seconds in self.alone], self.capacity / factor)


def predict_p95(speed: Speed, a_minute: float, devices: int = 1) -> float:
    """Infinite if the queue would grow without end. Each request goes to the device that comes free first."""
    if a_minute >= devices * speed.capacity:
        return math.inf
    random = np.random.default_rng(0)
    alone = random.choice(speed.alone, _ARRIVALS)
    occupied = alone * 60 / speed.capacity / fmean(speed.alone)
    arrivals = random.exponential(60 / a_minute, _ARRIVALS).cumsum()
    free_at, latencies = [0.0] * min(devices, _ARRIVALS), []
    for arrival, own, share in zip(arrivals.tolist(), alone.tolist(), occupied.tolist(), strict=True):
        start = max(arrival, free_at[0])
        heapq.heapreplace(free_at, start + share)
        latencies.append(start - arrival + max(own, share))
    return float(np.percentile(latencies, 95))


def holds(speed: Speed, goal: Goal, devices: int = 1) -> bool:
    has_room = goal.a_minute <= MOST_LOAD * devices * speed.capacity
    return has_room and predict_p95(speed, goal.a_minute, devices) <= goal.p95


def devices_needed(speed: Speed, goal: Goal) -> int | None:
    """None if a picture is too slow even with a device to itself."""
    least = max(1, math.ceil(goal.a_minute / (MOST_LOAD * speed.capacity)))
    if not holds(speed, goal, _ARRIVALS + least):
        return None
    return next(devices for devices in range(least, _ARRIVALS + least + 1) if holds(speed, goal, devices))


def affordable_share(speed: Speed, goal: Goal) -> float:
    """The largest share of a picture's present time with which the goal would hold, up to 1."""
    low, high = 0.0, 1.0
    for _ in range(12):
        middle = (low + high) / 2
        low, high = (middle, high) if holds(speed.scaled(middle), goal) else (low, middle)
    return low
