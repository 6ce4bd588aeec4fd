"""How long a graph takes on this device: a curve fitted at warm-up, and corrections learned from every call."""

import math
from dataclasses import dataclass, field
from operator import mul
from typing import NamedTuple

import numpy as np

# Each holds areas up to 1.41 times those of the last.
_AREA_CLASSES = 56
# Until then, a crowded call says more about the crowd than about its size.
_CALLS_TO_KNOW_THE_CROWD = 20


class Measurement(NamedTuple):
    batch_size: int
    area: int
    seconds: float


@dataclass
class CostModel:
    """A call's seconds when it has the device to itself. The corrections are logarithms."""

    curve: list[float]
    drift: float = 0
    by_area: list[float] = field(default_factory=lambda: [0] * _AREA_CLASSES)
    calls_by_area: list[int] = field(default_factory=lambda: [0] * _AREA_CLASSES)
    by_rows: dict[str, float] = field(default_factory=dict)
    calls_by_rows: dict[str, int] = field(default_factory=dict)
    # How much slower a call is beside other work. It is learned only to keep it out of the other corrections.
    crowding: float = 0
    crowded_calls: int = 0

    @classmethod
    def fit(cls, samples: list[Measurement]) -> "CostModel":
        from scipy.optimize import nnls  # Slow to import, and needed once.

        # Divided by the seconds, so that it is the relative error that is least.
        terms = np.array([np.divide(_terms(batch_size, area), seconds) for batch_size, area, seconds in samples])
        scale = terms.max(axis=0).clip(min=1e-30)
        return cls((nnls(terms / scale, np.ones(len(samples)))[0] / scale).tolist())

    def seconds(self, batch_size: int, area: int) -> float:
        fitted = sum(map(mul, self.curve, _terms(batch_size, area)))
        return fitted * math.exp(self.drift + self.by_area[_area_class(area)] + self.by_rows.get(str(batch_size), 0))

    def learn(self, sample: Measurement, crowded: bool = False) -> None:
        batch_size, area, seconds = sample
        error = math.log(seconds / self.seconds(batch_size, area)) - (self.crowding if crowded else 0)
        # One stall says little about the next call.
        error = min(1, max(-1, error))
        # Long calls are few, and steadier than short ones.
        rate = min(0.4, max(0.04, 2 * seconds))
        if crowded:
            self.crowded_calls += 1
            self.crowding += error * max(rate, 1 / self.crowded_calls)
            if self.crowded_calls < _CALLS_TO_KNOW_THE_CROWD:
                return
        else:
            self.drift += error * rate
        index = _area_class(area)
        self.calls_by_area[index] += 1
        self.by_area[index] += error * max(rate / 4, 1 / (self.calls_by_area[index] + 2))
        if batch_size > 2:
            calls = self.calls_by_rows[str(batch_size)] = self.calls_by_rows.get(str(batch_size), 0) + 1
            self.by_rows[str(batch_size)] = self.by_rows.get(str(batch_size), 0) + error * max(
                rate / 4, 1 / (calls + 4)
            )


def _terms(batch_size: int, area: int) -> tuple[float, ...]:
    """A call's own cost, a row's, the convolutions', and self-attention's."""
    return 1, batch_size, batch_size * area, batch_size * area * area


def _area_class(area: int) -> int:
    return round(2 * math.log2(max(1, area)))
