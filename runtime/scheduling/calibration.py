"""Times the graphs at rising sizes, for as long as a server's start can spare."""

import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import product
from typing import NamedTuple

from ...pipeline.engines import OutOfMemoryError
from ...pipeline.models.architecture import Architecture
from ...pipeline.spec.graph_inputs import Arrays, sample_inputs
from ...pipeline.spec.manifest import Manifest
from ...pipeline.spec.profiles import Shape
from .cost_model import CostModel, Measurement

# Takes a graph and its inputs. Returns what makes that call, and waits until it has ended.
PrepareCall = Callable[[str, Arrays], Callable[[], object]]

# No call starts that is expected to pass these. A plain pipeline's come to 32 s, which leaves room to be wrong.
_MAIN_DENOISER_SECONDS, _OTHER_DENOISER_SECONDS, _SMALL_GRAPH_SECONDS = 18, 10, 2
_VAE_SECONDS = {"vae_encoder": 4, "vae_decoder": 6}
_SMALLEST_SIDE = 32
# A call this short is mostly the wait between operators, which a second call always fills.
_BRIEF_SECONDS = 0.02
_WORTHWHILE_OVERLAP = 1.3


class Calibration(NamedTuple):
    costs: dict[str, CostModel]
    # Up to this area, calls that overlap get more done than calls that take turns.
    overlap_area: int


def calibrate(
    prepare_call: PrepareCall,
    manifest: Manifest,
    capacity: Callable[[int], int],
    may_overlap: bool,
    least_calls: int = 1,
    clock: Callable[[], float] = time.monotonic,
) -> Calibration:
    """`capacity` gives the pictures that fit in one denoiser's call at a square's side.

    Each shape is called at least `least_calls` times, and the quickest counts.
    """
    architecture = manifest.architecture
    timers = {graph: _Timer(graph, prepare_call, manifest, least_calls, clock) for graph in architecture.graphs}
    sides, guided = list(_sides(manifest)), architecture.cfg_batch_size
    timers["text_encoder"].measure(2, 0)
    timers["text_encoder"].measure(8, 0)
    for graph in ("vae_encoder", "vae_decoder"):
        for side in sides:
            timers[graph].measure(1, min(side, manifest.limits.vae_tile or side))
    if "safety_checker" in timers:
        timers["safety_checker"].measure(1, 0)
    # One row too, as after the guidance's cutoff.
    for graph, side, batch_size in product(architecture.denoisers[1:], sides, sorted({1, guided})):
        timers[graph].measure(batch_size, side)
    denoiser, overlap_area = timers[architecture.denoisers[0]], 0
    for side in sides:
        alone = denoiser.measure(guided, side)
        # The last seconds are better spent on a larger size.
        if alone is None or alone > _MAIN_DENOISER_SECONDS / 25:
            continue
        denoiser.measure(guided * min(4, capacity(side)), side)
        may_overlap = may_overlap and (
            alone < _BRIEF_SECONDS or denoiser.gain_of_overlap(side, alone) >= _WORTHWHILE_OVERLAP
        )
        if may_overlap:
            # Up to the next size that is timed.
            overlap_area = 2 * side * side
    return Calibration({graph: CostModel.fit(timer.samples) for graph, timer in timers.items()}, overlap_area)


class _Timer:
    def __init__(
        self, graph: str, prepare_call: PrepareCall, manifest: Manifest, least_calls: int, clock: Callable[[], float]
    ) -> None:
        self.samples: list[Measurement] = []
        self._least_calls = least_calls
        self._graph, self._prepare_call, self._manifest, self._clock = graph, prepare_call, manifest, clock
        self._seconds_left: float = _budget(graph, manifest.architecture)

    def measure(self, batch_size: int, side: int) -> float | None:
        """None if there is no time or no memory for it."""
        if self.samples and self._at_most(batch_size, side * side) > self._seconds_left:
            return None
        try:
            seconds = self._best_of_a_few(self._call_at(batch_size, side))
        except OutOfMemoryError:
            if not self.samples:
                raise
            return None
        self.samples.append(Measurement(batch_size, side * side, seconds))
        return seconds

    def gain_of_overlap(self, side: int, alone: float) -> float:
        call = self._call_at(self._manifest.architecture.cfg_batch_size, side)
        with suppress(OutOfMemoryError), ThreadPoolExecutor(2) as pool:
            return 2 * alone / self._best_of_a_few(lambda: list(pool.map(lambda _: call(), range(2))))
        return 0

    def _call_at(self, batch_size: int, side: int) -> Callable[[], object]:
        architecture = self._manifest.architecture
        latent = side // architecture.vae_scale
        return self._prepare_call(
            self._graph, sample_inputs(self._graph, Shape(batch_size, latent, latent, 1), architecture)
        )

    def _at_most(self, batch_size: int, area: int) -> float:
        """From the last call with as many rows or fewer, as if attention were half of its cost."""
        known = next(sample for sample in reversed(self.samples) if sample.batch_size <= batch_size)
        growth = max(1, area / max(1, known.area))
        return known.seconds * batch_size / known.batch_size * growth * (1 + growth) / 2

    def _best_of_a_few(self, work: Callable[[], object]) -> float:
        """A shape's first calls also set up its memory, its kernels and its CUDA graph."""
        times: list[float] = []
        while len(times) < 5 and (sum(times) < 0.25 or len(times) < self._least_calls):
            start = self._clock()
            work()
            times.append(self._clock() - start)
            self._seconds_left -= times[-1]
        return max(min(times), 1e-6)


def _budget(graph: str, architecture: Architecture) -> float:
    if graph == architecture.denoisers[0]:
        return _MAIN_DENOISER_SECONDS
    if graph in architecture.cached_denoisers:
        return _OTHER_DENOISER_SECONDS
    return _VAE_SECONDS.get(graph, _SMALL_GRAPH_SECONDS)


def _sides(manifest: Manifest) -> Iterator[int]:
    """Squares, each of about twice the last one's area, up to twice the native area."""
    architecture = manifest.architecture
    native = architecture.native_width * architecture.native_height
    largest = math.isqrt(min(manifest.limits.max_area, max(2 * native, 192 * 192)))
    side = float(min(largest, max(_SMALLEST_SIDE, math.isqrt(native) // 8)))
    while int(side) <= largest:
        yield max(1, int(side) // architecture.side_multiple) * architecture.side_multiple
        side *= math.sqrt(2)
