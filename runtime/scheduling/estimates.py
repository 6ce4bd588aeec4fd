"""A pipeline's costs, as its stages share them, and the work that they foretell for a picture."""

import math
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from ...pipeline.request.job import Plan
from ...pipeline.sampling.denoiser_calls import UnetCall, plan_unet_calls
from ...pipeline.sampling.tasks import family_of
from ...pipeline.spec.manifest import MAX_CHUNKS, Manifest
from .calibration import Calibration
from .costs import Cost
from .ledger import Ledger

_CHARACTERS_A_CHUNK = 300
# Rough, and small beside a graph's. They keep a flood of huge photos from counting as no work.
_SECONDS_TO_READ_A_PIXEL = 1e-8
_SECONDS_TO_WRITE_A_PIXEL = 5e-8


class Work(NamedTuple):
    """A picture's seconds in each stage, if it had the device to itself."""

    prepare: float
    denoise: float
    finish: float


class Costs:
    """Filed under what they depend on, so that a restart, or a reload of the same graphs, measures nothing again."""

    def __init__(self, ledger: Ledger, manifest: Manifest, device: str) -> None:
        self._ledger, self._manifest = ledger, manifest
        fingerprints = "".join(record.fingerprint[:12] for record in manifest.graphs.values())
        self._prefix = f"costs/{device}/{manifest.name}/{fingerprints}/"

    @property
    def are_measured(self) -> bool:
        return self.overlap_area is not None

    @property
    def overlap_area(self) -> int:
        return self._ledger.fact(self._prefix + "overlap_area")

    def of(self, graph: str) -> Cost:
        return Cost(**self._ledger.fact(self._prefix + graph))

    def store(self, graph: str, cost: Cost) -> None:
        self._ledger.set_fact(self._prefix + graph, vars(cost))

    def store_calibration(self, calibration: Calibration) -> None:
        with self._ledger.writing():
            for graph, cost in calibration.costs.items():
                self.store(graph, cost)
            self._ledger.set_fact(self._prefix + "overlap_area", calibration.overlap_area)

    def estimate(self, plan: Plan, photo_pixels: int) -> Work:
        reading = photo_pixels * _SECONDS_TO_READ_A_PIXEL
        screening = self.of("safety_checker").seconds(1, 0) if self._manifest.architecture.screen else 0
        if plan.returns_photo:
            return Work(reading, 0, screening + plan.area * _SECONDS_TO_WRITE_A_PIXEL)
        prompts = 2 if plan.guided else 1
        characters = max(len(plan.prompt), len(plan.negative_prompt), 1)
        chunks = min(MAX_CHUNKS, math.ceil(characters / _CHARACTERS_A_CHUNK))
        prepare = reading + self.of("text_encoder").seconds(prompts * chunks, 0)
        if photos := len(family_of(self._manifest).photos_encoded(plan)):
            prepare += photos * self.of("vae_encoder").seconds(1, plan.area)
        denoise = seconds_of_calls(plan_unet_calls(plan, self._manifest), plan.area, self.of)
        return Work(prepare, denoise, screening + self.of("vae_decoder").seconds(1, plan.area))


def seconds_of_calls(calls: list[UnetCall], area: int, cost_of: Callable[[str], Cost]) -> float:
    return sum(count * cost_of(graph).seconds(rows, area) for (graph, rows), count in Counter(calls).items())
