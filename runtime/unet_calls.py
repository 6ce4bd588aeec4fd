"""The calls to the UNet that a picture takes, with its shortcuts."""

from typing import NamedTuple

from .job import Plan
from .manifest import Manifest
from .schedulers import count_unet_calls


class UnetCall(NamedTuple):
    # `unet`, or `unet_cached`, which reuses the deep features of the last whole call.
    graph: str
    # Two with guidance: the negative prompt's, then the prompt's.
    rows: int


def plan_unet_calls(plan: Plan, manifest: Manifest, count: int | None = None) -> list[UnetCall]:
    """`count` is the scheduler's own number of calls, where one has been made."""
    count = count_unet_calls(plan, manifest) if count is None else count
    guided = count if plan.steps_guided == plan.steps_run else count_unet_calls(plan, manifest, plan.steps_guided)
    return [
        UnetCall("unet_cached" if call % plan.cache_interval else "unet", 2 if call < guided else 1)
        for call in range(count)
    ]
