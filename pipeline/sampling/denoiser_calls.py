"""The calls to the denoiser that a picture takes, with its shortcuts."""

from typing import NamedTuple

from ..request.job import Plan
from ..spec.manifest import Manifest
from .schedulers import count_denoiser_calls


class DenoiserCall(NamedTuple):
    # A whole denoiser, or a cached one, which reuses the deep features of the last whole call.
    graph: str
    # One without guidance.
    rows: int


def plan_denoiser_calls(plan: Plan, manifest: Manifest, count: int | None = None) -> list[DenoiserCall]:
    """`count` is the scheduler's own number of calls, where one has been made."""
    if count is None:
        count = count_denoiser_calls(plan, manifest)
    guided = count
    if plan.steps_guided != plan.steps_run:
        guided = count_denoiser_calls(plan, manifest, plan.steps_guided)
    whole = manifest.architecture.denoiser_for(plan)
    cached = manifest.architecture.cached_denoisers[whole]
    return [
        DenoiserCall(cached if call % plan.cache_interval else whole, plan.guided_rows if call < guided else 1)
        for call in range(count)
    ]
