"""A pipeline's costs, as its stages share them, and the work that they foretell for a picture."""

import math
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from ...pipeline.images.tiles import vae_call_areas
from ...pipeline.request.job import GenerationParams
from ...pipeline.sampling.denoiser_calls import DenoiserCall, list_denoiser_calls
from ...pipeline.sampling.tasks import task_of
from ...pipeline.spec.manifest import Manifest
from ..scheduling.calibration import Calibration
from ..scheduling.cost_model import CostModel
from .database import SharedState

_CHARACTERS_A_CHUNK = 300
# Rough, and small beside a graph's. They keep a flood of huge photos from counting as no work.
_SECONDS_TO_READ_A_PIXEL = 1e-8
_SECONDS_TO_WRITE_A_PIXEL = 5e-8


class Work(NamedTuple):
    """A picture's seconds in each part of its way, with the device to itself. The middle three are the worker's."""

    prepare: float
    encode: float
    denoise: float
    decode: float
    finish: float


class CostEstimates:
    """Filed under what they depend on, so that a restart, or a reload of the same graphs, measures nothing again."""

    def __init__(self, ledger: SharedState, manifest: Manifest, device: str) -> None:
        self._ledger, self._manifest = ledger, manifest
        fingerprints = "".join(record.fingerprint[:12] + record.engine for record in manifest.graphs.values())
        self._prefix = f"costs/{device}/{manifest.name}/{fingerprints}/"

    @property
    def are_measured(self) -> bool:
        return self.overlap_area is not None

    @property
    def overlap_area(self) -> int:
        return self._ledger.fact(self._prefix + "overlap_area")

    def of(self, graph: str) -> CostModel:
        return CostModel(**self._ledger.fact(self._prefix + graph))

    def store(self, graph: str, cost: CostModel) -> None:
        self._ledger.set_fact(self._prefix + graph, vars(cost))

    def read_calibration(self) -> Calibration:
        return Calibration({graph: self.of(graph) for graph in self._manifest.graphs}, self.overlap_area)

    def store_calibration(self, calibration: Calibration) -> None:
        with self._ledger.writing():
            for graph, cost in calibration.costs.items():
                self.store(graph, cost)
            self._ledger.set_fact(self._prefix + "overlap_area", calibration.overlap_area)

    def estimate(self, params: GenerationParams, photo_pixels: int) -> Work:
        reading = photo_pixels * _SECONDS_TO_READ_A_PIXEL
        architecture = self._manifest.architecture
        finishing = params.area * _SECONDS_TO_WRITE_A_PIXEL
        if architecture.safety_checker:
            finishing += self.of("safety_checker").seconds(1, 0)
        if params.returns_init_image:
            return Work(reading, 0, 0, 0, finishing)
        prompts = 2 if params.guided else 1
        characters = max(len(params.prompt), len(params.negative_prompt), 1)
        chunks = math.ceil(characters / _CHARACTERS_A_CHUNK)
        encoding = self.of("text_encoder").seconds(prompts * chunks, 0)
        if photos := len(task_of(params, architecture).images_to_encode):
            encoding += photos * self._vae_seconds("vae_encoder", params)
        denoising = seconds_of_calls(list_denoiser_calls(params, self._manifest), params.area, self.of)
        return Work(reading, encoding, denoising, self._vae_seconds("vae_decoder", params), finishing)

    def _vae_seconds(self, graph: str, params: GenerationParams) -> float:
        cost = self.of(graph)
        return sum(cost.seconds(1, area) for area in vae_call_areas(params, self._manifest))


def seconds_of_calls(calls: list[DenoiserCall], area: int, cost_of: Callable[[str], CostModel]) -> float:
    return sum(
        count * cost_of(graph).seconds(batch_size, area) for (graph, batch_size), count in Counter(calls).items()
    )
