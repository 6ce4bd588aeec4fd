"""The records of what a search measured and chose."""

from dataclasses import dataclass
from typing import NamedTuple

from PIL import Image

from .quality import Quality
from .queueing import Goal, Performance, devices_needed, predict_p95
from .samples import Sample
from .sampling_settings import SamplingSettings
from .schemas import Verdict
from .trials import TrafficTrial


class Candidate(NamedTuple):
    """Settings whose quality and speed have both been measured."""

    settings: SamplingSettings
    quality: Quality
    performance: Performance


class QualityScore(NamedTuple):
    """The mean quality of some settings, over the samples that were generated with them."""

    quality: Quality
    sample_count: int
    # Their predicted time, as a share of the time at full quality.
    relative_time: float


class ImagePair(NamedTuple):
    """A sample at full quality and with the chosen settings, to be shown side by side."""

    sample: Sample
    full_quality: Image.Image
    tuned: Image.Image


@dataclass(frozen=True)
class SearchResult:
    """The settings that the search chose, and the evidence for them."""

    goal: Goal
    min_psnr: float
    verdict: Verdict
    full_quality: Candidate
    # If the goal can't be met, this is the fastest candidate of acceptable quality.
    chosen: Candidate
    traffic_trial: TrafficTrial
    # The chosen settings' capacity in a second and longer trial, run after they were chosen.
    confirmed_capacity: float
    scores: dict[SamplingSettings, QualityScore]

    @property
    def meets_goal(self) -> bool:
        return self.verdict != "can't hold"

    @property
    def predicted_p95(self) -> float:
        return predict_p95(self.chosen.performance, self.goal.rate)

    def devices_for(self, candidate: Candidate) -> int | None:
        """Returns how many such devices would meet the goal with a candidate, or None if no number would."""
        needed = devices_needed(candidate.performance, self.goal)
        if needed is None:
            return None
        if candidate is self.chosen and self.meets_goal:
            return needed
        # A real trial has shown that one device is not enough, whatever the simulation says.
        return max(2, needed)
