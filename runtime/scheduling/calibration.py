"""Calibration: times each graph at rising sizes when the server starts, and fits its cost model to those times."""

import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import product
from typing import NamedTuple

from ...pipeline.engines import OutOfMemoryError
from ...pipeline.models.architecture import Architecture
from ...pipeline.spec.capacity import text_batch_size
from ...pipeline.spec.graph_inputs import Arrays, sample_inputs
from ...pipeline.spec.manifest import Manifest
from ...pipeline.spec.profiles import Shape
from .cost_model import CostModel, Measurement

# Takes a graph and its inputs, and returns a function that makes that call and waits until it has ended.
PrepareCall = Callable[[str, Arrays], Callable[[], object]]

# Each graph's time budget: no call starts that is expected to exceed it. A plain pipeline's add up to 32 s.
_MAIN_DENOISER_SECONDS, _OTHER_DENOISER_SECONDS, _SMALL_GRAPH_SECONDS = 18, 10, 2
_VAE_SECONDS = {"vae_encoder": 4, "vae_decoder": 6}
_SMALLEST_SIDE = 32
# A call this short is mostly the wait between operators, which a second call always fills.
_BRIEF_SECONDS = 0.02
_WORTHWHILE_OVERLAP = 1.3


class Calibration(NamedTuple):
    """What has been measured of one pipeline on one device."""

    costs: dict[str, CostModel]
    # Up to this area, calls that overlap get more done than calls that run one after another.
    overlap_area: int


def calibrate(
    prepare_call: PrepareCall,
    manifest: Manifest,
    capacity: Callable[[int], int],
    may_overlap: bool,
    min_calls: int = 1,
    clock: Callable[[], float] = time.monotonic,
) -> Calibration:
    """Times the pipeline's graphs. `capacity` says how many square images of a side fit in one denoiser call.

    Each shape is called at least `min_calls` times, and the quickest counts.
    """
    architecture = manifest.architecture
    timers = {graph: _GraphTimer(graph, prepare_call, manifest, min_calls, clock) for graph in architecture.graphs}
    sides, cfg_batch_size = list(_square_sides(manifest)), architecture.cfg_batch_size
    timers["text_encoder"].measure(2, 0)
    timers["text_encoder"].measure(min(8, text_batch_size(architecture)), 0)
    for graph in ("vae_encoder", "vae_decoder"):
        for side in sides:
            timers[graph].measure(1, min(side, manifest.limits.vae_tile or side))
    if "safety_checker" in timers:
        timers["safety_checker"].measure(1, 0)
    # With a batch size of 1 too, as after the guidance cutoff.
    for graph, side, batch_size in product(architecture.denoisers[1:], sides, sorted({1, cfg_batch_size})):
        timers[graph].measure(batch_size, side)
    overlap_area = _time_main_denoiser(timers[architecture.denoisers[0]], sides, cfg_batch_size, capacity, may_overlap)
    return Calibration({graph: CostModel.fit(timer.measurements) for graph, timer in timers.items()}, overlap_area)


class _GraphTimer:
    """Times one graph, within its budget."""

    def __init__(
        self, graph: str, prepare_call: PrepareCall, manifest: Manifest, min_calls: int, clock: Callable[[], float]
    ) -> None:
        self.measurements: list[Measurement] = []
        self._min_calls = min_calls
        self._graph, self._prepare_call, self._manifest, self._clock = graph, prepare_call, manifest, clock
        self._seconds_left: float = _time_budget(graph, manifest.architecture)

    def measure(self, batch_size: int, side: int) -> float | None:
        """Times a call on square images, and returns its seconds, or None if there is no time or no memory for it."""
        if self.measurements and self._upper_bound(batch_size, side * side) > self._seconds_left:
            return None
        try:
            seconds = self._fastest_of_several(self._call_at(batch_size, side))
        except OutOfMemoryError:
            if not self.measurements:
                raise
            return None
        self.measurements.append(Measurement(batch_size, side * side, seconds))
        return seconds

    def speedup_from_overlap(self, side: int, alone: float) -> float:
        """How much faster two calls are at once than one after the other. `alone` is the seconds of one."""
        call = self._call_at(self._manifest.architecture.cfg_batch_size, side)
        with suppress(OutOfMemoryError), ThreadPoolExecutor(2) as pool:
            return 2 * alone / self._fastest_of_several(lambda: list(pool.map(lambda _: call(), range(2))))
        return 0

    def _call_at(self, batch_size: int, side: int) -> Callable[[], object]:
        architecture = self._manifest.architecture
        latent = side // architecture.vae_scale
        return self._prepare_call(
            self._graph, sample_inputs(self._graph, Shape(batch_size, latent, latent, 1), architecture)
        )

    def _upper_bound(self, batch_size: int, area: int) -> float:
        """Extrapolates from the last call whose batch was no larger, as if attention were half of its cost."""
        known = next(measurement for measurement in reversed(self.measurements) if measurement.batch_size <= batch_size)
        growth = max(1, area / max(1, known.area))
        return known.seconds * batch_size / known.batch_size * growth * (1 + growth) / 2

    def _fastest_of_several(self, work: Callable[[], object]) -> float:
        """The fastest counts, since a shape's first calls also set up its memory, kernels and CUDA graph."""
        times: list[float] = []
        while len(times) < 5 and (sum(times) < 0.25 or len(times) < self._min_calls):
            start = self._clock()
            work()
            times.append(self._clock() - start)
            self._seconds_left -= times[-1]
        return max(min(times), 1e-6)


def _time_main_denoiser(
    timer: _GraphTimer, sides: list[int], cfg_batch_size: int, capacity: Callable[[int], int], may_overlap: bool
) -> int:
    """Times it with one image, with a batch, and with two calls at once. Returns the overlap area."""
    overlap_area = 0
    for side in sides:
        alone = timer.measure(cfg_batch_size, side)
        # The last seconds are better spent on a larger size.
        if alone is None or alone > _MAIN_DENOISER_SECONDS / 25:
            continue
        timer.measure(cfg_batch_size * min(4, capacity(side)), side)
        if may_overlap and alone >= _BRIEF_SECONDS:
            may_overlap = timer.speedup_from_overlap(side, alone) >= _WORTHWHILE_OVERLAP
        if may_overlap:
            # Up to the next size that is timed.
            overlap_area = 2 * side * side
    return overlap_area


def _time_budget(graph: str, architecture: Architecture) -> float:
    if graph == architecture.denoisers[0]:
        return _MAIN_DENOISER_SECONDS
    if graph in architecture.cached_variant_of:
        return _OTHER_DENOISER_SECONDS
    return _VAE_SECONDS.get(graph, _SMALL_GRAPH_SECONDS)


def _square_sides(manifest: Manifest) -> Iterator[int]:
    """Yields the sides of squares, each of about twice the last one's area, up to twice the native area."""
    architecture = manifest.architecture
    native = architecture.native_width * architecture.native_height
    largest = math.isqrt(min(manifest.limits.max_area, max(2 * native, 192 * 192)))
    side = float(min(largest, max(_SMALLEST_SIDE, math.isqrt(native) // 8)))
    while int(side) <= largest:
        yield max(1, int(side) // architecture.side_multiple) * architecture.side_multiple
        side *= math.sqrt(2)
