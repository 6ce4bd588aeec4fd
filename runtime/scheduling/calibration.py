"""Times the graphs at rising sizes, for as long as a server's start can spare."""

import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import product
from typing import NamedTuple

from ...pipeline.batches import OutOfMemoryError, Tensors
from ...pipeline.spec.graph_inputs import sample_inputs
from ...pipeline.spec.manifest import Manifest
from ...pipeline.spec.profiles import Shape
from .costs import Cost, Sample

# No call starts that is expected to pass these. The first five come to 32 s, which leaves room to be wrong.
_BUDGET_SECONDS = {
    **{"text_encoder": 2, "vae_encoder": 4, "vae_decoder": 6, "unet": 18, "unet_cached": 2},
    **{"unet_control": 10, "unet_control_cached": 1, "safety_checker": 2},
}
_SMALLEST_SIDE = 32
# A call this short is mostly the wait between operators and between processes, which a second call always fills.
_BRIEF_SECONDS = 0.02
_WORTHWHILE_OVERLAP = 1.3


class Calibration(NamedTuple):
    costs: dict[str, Cost]
    # Up to this area, UNet calls that overlap get more done than calls that take turns.
    overlap_area: int


def calibrate(
    call: Callable[[str, Tensors], object],
    manifest: Manifest,
    capacity: Callable[[int], int],
    may_overlap: bool,
    clock: Callable[[], float] = time.monotonic,
) -> Calibration:
    """`capacity` gives the pictures that fit in one UNet call at a square's side."""
    timers = {graph: _Timer(graph, call, manifest, clock) for graph in manifest.architecture.graphs}
    sides, guided = list(_sides(manifest)), manifest.architecture.guided_rows
    timers["text_encoder"].measure(2, 0)
    timers["text_encoder"].measure(8, 0)
    for graph in ("vae_encoder", "vae_decoder"):
        for side in sides:
            timers[graph].measure(1, min(side, manifest.limits.vae_tile or side))
    if "safety_checker" in timers:
        timers["safety_checker"].measure(1, 0)
    # One row too, as after the guidance's cutoff.
    for graph, side, rows in product(manifest.architecture.unets[1:], sides, sorted({1, guided})):
        timers[graph].measure(rows, side)
    unet, overlap_area = timers["unet"], 0
    for side in sides:
        alone = unet.measure(guided, side)
        # The last seconds are better spent on a larger size.
        if alone is None or alone > _BUDGET_SECONDS["unet"] / 25:
            continue
        unet.measure(guided * min(4, capacity(side)), side)
        may_overlap = may_overlap and (
            alone < _BRIEF_SECONDS or unet.gain_of_overlap(side, alone) >= _WORTHWHILE_OVERLAP
        )
        if may_overlap:
            # Up to the next size that is timed.
            overlap_area = 2 * side * side
    return Calibration({graph: Cost.fit(timer.samples) for graph, timer in timers.items()}, overlap_area)


class _Timer:
    def __init__(
        self, graph: str, call: Callable[[str, Tensors], object], manifest: Manifest, clock: Callable[[], float]
    ) -> None:
        self.samples: list[Sample] = []
        self._graph, self._call, self._manifest, self._clock = graph, call, manifest, clock
        self._seconds_left: float = _BUDGET_SECONDS[graph]

    def measure(self, rows: int, side: int) -> float | None:
        """None if there is no time or no memory for it."""
        if self.samples and self._at_most(rows, side * side) > self._seconds_left:
            return None
        inputs = self._inputs(rows, side)
        try:
            seconds = self._best_of_a_few(lambda: self._call(self._graph, inputs))
        except OutOfMemoryError:
            if not self.samples:
                raise
            return None
        self.samples.append(Sample(rows, side * side, seconds))
        return seconds

    def gain_of_overlap(self, side: int, alone: float) -> float:
        inputs = [self._inputs(self._manifest.architecture.guided_rows, side)] * 2
        with suppress(OutOfMemoryError), ThreadPoolExecutor(2) as pool:
            return 2 * alone / self._best_of_a_few(lambda: list(pool.map(self._call, [self._graph] * 2, inputs)))
        return 0

    def _inputs(self, rows: int, side: int) -> Tensors:
        architecture = self._manifest.architecture
        latent = side // architecture.vae_scale
        return sample_inputs(self._graph, Shape(rows, latent, latent, 1), architecture)

    def _at_most(self, rows: int, area: int) -> float:
        """From the last call with as many rows or fewer, as if attention were half of its cost."""
        known = next(sample for sample in reversed(self.samples) if sample.rows <= rows)
        growth = max(1, area / max(1, known.area))
        return known.seconds * rows / known.rows * growth * (1 + growth) / 2

    def _best_of_a_few(self, work: Callable[[], object]) -> float:
        """A shape's first call also sets up its memory, which only a short call notices."""
        times: list[float] = []
        while len(times) < 5 and sum(times) < 0.25:
            start = self._clock()
            work()
            times.append(self._clock() - start)
            self._seconds_left -= times[-1]
        return max(min(times), 1e-6)


def _sides(manifest: Manifest) -> Iterator[int]:
    """Squares, each of about twice the last one's area, up to twice the native area."""
    architecture = manifest.architecture
    native = architecture.native_width * architecture.native_height
    largest = math.isqrt(min(manifest.limits.max_area, max(2 * native, 192 * 192)))
    side = float(min(largest, max(_SMALLEST_SIDE, math.isqrt(native) // 8)))
    while int(side) <= largest:
        yield max(8, int(side) // 8 * 8)
        side *= math.sqrt(2)
