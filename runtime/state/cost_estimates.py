"""A pipeline's cost models on one device. Its worker measures and updates them, and admission reads them."""

from typing import NamedTuple

from ...pipeline.request.params import GenerationParams
from ...pipeline.spec.manifest import Manifest
from ..scheduling.calibration import Calibration
from ..scheduling.cost_model import CostModel
from ..scheduling.work_estimate import WorkEstimate, estimate_work
from .shared_state import OverlapLimit, SharedState


class CostEstimates:
    """They are stored under all that they depend on, so a reload of the same graphs measures nothing again."""

    def __init__(self, state: SharedState, manifest: Manifest, device: str) -> None:
        self._state = state
        self._manifest = manifest
        fingerprints = "".join(record.fingerprint[:12] + record.engine for record in manifest.graphs.values())
        self._key = f"{device}/{manifest.name}/{fingerprints}"

    def estimate(self, params: GenerationParams, input_pixels: int) -> WorkEstimate:
        """Predicts the work of one image. The device must have been calibrated."""
        return estimate_work(params, input_pixels, self._manifest, self._cost_model)

    def read_calibration(self) -> Calibration | None:
        """Returns None if the device has not been calibrated for these graphs."""
        overlap_limit = self._state.overlap_limits.get(self._key)
        if overlap_limit is None:
            return None
        return Calibration({graph: self._cost_model(graph) for graph in self._manifest.graphs}, overlap_limit.area)

    def store_calibration(self, calibration: Calibration) -> None:
        with self._state.transaction():
            self.store_cost_models(calibration.costs)
            self._state.overlap_limits.put(self._key, OverlapLimit(calibration.overlap_area))

    def store_cost_models(self, by_graph: dict[str, CostModel]) -> None:
        for graph, cost_model in by_graph.items():
            self._state.cost_models.put(f"{self._key}/{graph}", cost_model)

    def _cost_model(self, graph: str) -> CostModel:
        cost_model = self._state.cost_models.get(f"{self._key}/{graph}")
        assert cost_model
        return cost_model


class SavedCalibrations(NamedTuple):
    """Every pipeline's calibration. The supervisor carries them across a restart, which then measures nothing."""

    cost_models: dict[str, CostModel]
    overlap_limits: dict[str, OverlapLimit]

    @classmethod
    def read(cls, state: SharedState) -> "SavedCalibrations":
        # The limits first: each is stored with its cost models, so none of those can then be missing.
        overlap_limits = state.overlap_limits.all()
        return cls(state.cost_models.all(), overlap_limits)

    def restore(self, state: SharedState) -> None:
        for key, cost_model in self.cost_models.items():
            state.cost_models.put(key, cost_model)
        for key, overlap_limit in self.overlap_limits.items():
            state.overlap_limits.put(key, overlap_limit)
