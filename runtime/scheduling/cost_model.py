"""Predicts how long a call to one graph takes on this device."""

import math
from dataclasses import dataclass, field
from operator import mul
from typing import NamedTuple

import numpy as np

# Each bucket holds areas up to 1.41 times those of the one before.
_AREA_BUCKETS = 56
# Until there have been this many contended calls, one says more about the contention than about its own size.
_CALLS_TO_LEARN_CONTENTION = 20


class Measurement(NamedTuple):
    """One timed call. `area` is the pixels of one image in it."""

    batch_size: int
    area: int
    seconds: float


@dataclass
class CostModel:
    """The seconds of a call that has the device to itself.

    It is a curve that is fitted when the server starts, times corrections that are learned from every later call. The
    corrections are stored as logarithms.
    """

    # The coefficient of each of `_terms`.
    curve: list[float]
    # The correction that applies to every call, as when the whole device slows down.
    drift: float = 0
    by_area: list[float] = field(default_factory=lambda: [0] * _AREA_BUCKETS)
    calls_by_area: list[int] = field(default_factory=lambda: [0] * _AREA_BUCKETS)
    # The keys are strings, since this is stored as JSON.
    by_batch_size: dict[str, float] = field(default_factory=dict)
    calls_by_batch_size: dict[str, int] = field(default_factory=dict)
    # How much slower a call is beside other work. It is learned only to keep it out of the other corrections.
    contention: float = 0
    contended_calls: int = 0

    @classmethod
    def fit(cls, measurements: list[Measurement]) -> "CostModel":
        """Fits the curve by non-negative least squares."""
        from scipy.optimize import nnls  # Slow to import, and needed once.

        # Each is divided by its seconds, so that the fit minimises the relative error.
        terms = np.array([np.divide(_terms(each.batch_size, each.area), each.seconds) for each in measurements])
        scale = terms.max(axis=0).clip(min=1e-30)
        coefficients, _ = nnls(terms / scale, np.ones(len(measurements)))
        return cls((coefficients / scale).tolist())

    def seconds(self, batch_size: int, area: int) -> float:
        fitted = sum(map(mul, self.curve, _terms(batch_size, area)))
        correction = self.drift + self.by_area[_area_bucket(area)] + self.by_batch_size.get(str(batch_size), 0)
        return fitted * math.exp(correction)

    def learn(self, measurement: Measurement, is_contended: bool = False) -> None:
        """Updates the corrections from one call. It is contended if other requests were using the device too."""
        batch_size, area, seconds = measurement
        error = math.log(seconds / self.seconds(batch_size, area))
        if is_contended:
            error -= self.contention
        # One stall says little about the next call.
        error = min(1, max(-1, error))
        # Long calls are few, and steadier than short ones.
        learning_rate = min(0.4, max(0.04, 2 * seconds))
        if is_contended:
            self.contended_calls += 1
            self.contention += error * max(learning_rate, 1 / self.contended_calls)
            if self.contended_calls < _CALLS_TO_LEARN_CONTENTION:
                return
        else:
            self.drift += error * learning_rate

        bucket = _area_bucket(area)
        self.calls_by_area[bucket] += 1
        self.by_area[bucket] += error * max(learning_rate / 4, 1 / (self.calls_by_area[bucket] + 2))
        if batch_size > 2:
            key = str(batch_size)
            self.calls_by_batch_size[key] = self.calls_by_batch_size.get(key, 0) + 1
            step = error * max(learning_rate / 4, 1 / (self.calls_by_batch_size[key] + 4))
            self.by_batch_size[key] = self.by_batch_size.get(key, 0) + step


def _terms(batch_size: int, area: int) -> tuple[float, ...]:
    """The curve's terms: the overhead of a call, that of a batch element, the convolutions, and self-attention."""
    return 1, batch_size, batch_size * area, batch_size * area * area


def _area_bucket(area: int) -> int:
    return round(2 * math.log2(max(1, area)))
