"""The calls to the UNet that a picture takes, with its shortcuts."""

from typing import NamedTuple

from ..models.architecture import CACHED_UNETS
from ..request.job import Plan
from ..spec.manifest import Manifest
from .schedulers import count_unet_calls


class UnetCall(NamedTuple):
    # A whole UNet, or a cached one, which reuses the deep features of the last whole call.
    graph: str
    # One without guidance.
    rows: int


def plan_unet_calls(plan: Plan, manifest: Manifest, count: int | None = None) -> list[UnetCall]:
    """`count` is the scheduler's own number of calls, where one has been made."""
    count = count_unet_calls(plan, manifest) if count is None else count
    guided = count if plan.steps_guided == plan.steps_run else count_unet_calls(plan, manifest, plan.steps_guided)
    whole = "unet_control" if plan.control_scale else "unet"
    return [
        UnetCall(CACHED_UNETS[whole] if call % plan.cache_interval else whole, plan.guided_rows if call < guided else 1)
        for call in range(count)
    ]
