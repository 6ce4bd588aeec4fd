"""The JSON of `ops tune --json`, which `--apply` also stores in `tuning.json`. No key may be renamed or removed."""

from typing import Literal, TypedDict

Verdict = Literal["holds", "holds with settings", "can't hold"]


class GoalJson(TypedDict):
    """What the user asked for: `--rate`, `--p95` and `--min-psnr`."""

    rate: float
    p95: float
    min_psnr: float


class CandidateJson(TypedDict):
    """One set of settings, with its measured quality and capacity."""

    # The keys are the names of a request's inputs.
    settings: dict[str, str | float]
    psnr: float
    ssim: float
    capacity: float
    devices: int | None


class RealRunJson(TypedDict):
    """How the chosen settings did under real traffic."""

    requests: int
    in_time: float
    p95: float | None
    capacity: float


class SearchResultJson(TypedDict):
    """The whole result. The command adds the keys `applied` and `report` to what it prints."""

    goal: GoalJson
    verdict: Verdict
    full_quality: CandidateJson
    chosen: CandidateJson
    predicted_p95: float | None
    real_run: RealRunJson
