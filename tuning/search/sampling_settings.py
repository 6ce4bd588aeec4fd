"""The settings that tuning may change, and which of them are worth drawing."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ...client.fields import Values

# Both are of second order, so they come close to the full picture in few steps. Neither adds noise of its own.
_SCHEDULERS = ("dpmpp_2m", "unipc")
# Guidance cutoffs and cache intervals, the likeliest first, since a slow device has time for only a few.
_SHORTCUTS = [
    (0.5, 2), (0.5, 1), (0.5, 3), (1.0, 1), (1.0, 2), (0.25, 2), (0.75, 2),
    (0.25, 3), (0.25, 1), (1.0, 3), (0.75, 1), (0.5, 5), (0.25, 5),
]  # fmt: skip


class Choice(NamedTuple):
    scheduler: str
    steps: int
    guidance_cutoff: float = 1.0
    cache_interval: int = 1

    def as_inputs(self) -> Values:
        return {
            "scheduler": self.scheduler,
            "steps": self.steps,
            "guidance_cutoff": self.guidance_cutoff,
            "cache_interval": self.cache_interval,
        }

    @property
    def flags(self) -> str:
        return " ".join(f"--{name.replace('_', '-')} {value}" for name, value in self.as_inputs().items())


def choices_within(full: Choice, fits: Callable[[Choice], bool]) -> Iterator[Choice]:
    """For each scheduler and pair of shortcuts, the most steps that fit."""
    schedulers = dict.fromkeys((full.scheduler, *_SCHEDULERS))
    for shortcuts in _SHORTCUTS:
        for scheduler in schedulers:
            if (choice := with_most_steps(Choice(scheduler, full.steps, *shortcuts), fits)) and choice != full:
                yield choice


def with_most_steps(choice: Choice, fits: Callable[[Choice], bool]) -> Choice | None:
    steps = bisect_left(range(1, choice.steps + 1), True, key=lambda steps: not fits(choice._replace(steps=steps)))
    return choice._replace(steps=steps) if steps else None
