"""The settings that tuning may change, and which combinations of them are worth trying."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ...client.fields import SCHEDULERS, Values

# Both are second-order solvers, so they get close to the full-quality image in few steps. Neither adds its own noise.
_FAST_SCHEDULERS = ("dpmpp_2m", "unipc")
# The approximate optimisations, as (guidance cutoff, cache interval).
# The most promising come first, since a slow device has time to try only a few.
_APPROXIMATIONS = [
    (0.5, 2), (0.5, 1), (0.5, 3), (1.0, 1), (1.0, 2), (0.25, 2), (0.75, 2),
    (0.25, 3), (0.25, 1), (1.0, 3), (0.75, 1), (0.5, 5), (0.25, 5),
]  # fmt: skip


class SamplingSettings(NamedTuple):
    """The inputs that trade an image's quality for speed. By default, both approximate optimisations are off."""

    scheduler: str
    steps: int
    guidance_cutoff: float = 1.0
    cache_interval: int = 1

    @classmethod
    def from_inputs(cls, values: Values) -> "SamplingSettings":
        return cls(values["scheduler"], values["steps"], values["guidance_cutoff"], values["cache_interval"])

    def as_inputs(self) -> Values:
        """Returns the settings under the names that requests, reports and `tuning.json` use."""
        return {
            "scheduler": self.scheduler,
            "steps": self.steps,
            "guidance_cutoff": self.guidance_cutoff,
            "cache_interval": self.cache_interval,
        }

    def as_flags(self) -> str:
        """Returns the settings as flags for `ops query`."""
        return " ".join(f"--{name.replace('_', '-')} {value}" for name, value in self.as_inputs().items())


class Choices(NamedTuple):
    """What one pipeline lets tuning choose among."""

    schedulers: Sequence[str]
    # Whether it has classifier-free guidance that could be cut off.
    is_guided: bool


ANY_CHOICES = Choices(SCHEDULERS, is_guided=True)
TUNED_INPUTS = ("scheduler", "steps", "guidance_cutoff", "cache_interval")
# Tells whether settings are within a budget of time.
BudgetCheck = Callable[[SamplingSettings], bool]


def settings_within_budget(
    full_quality: SamplingSettings, fits: BudgetCheck, choices: Choices = ANY_CHOICES
) -> Iterator[SamplingSettings]:
    """Yields each combination of a scheduler and approximate optimisations, with the most steps that fit."""
    schedulers = dict.fromkeys(
        (full_quality.scheduler, *(each for each in _FAST_SCHEDULERS if each in choices.schedulers))
    )
    approximations = _APPROXIMATIONS
    if not choices.is_guided:
        approximations = list(dict.fromkeys((1.0, cache_interval) for _, cache_interval in _APPROXIMATIONS))
    for guidance_cutoff, cache_interval in approximations:
        for scheduler in schedulers:
            with_all_steps = SamplingSettings(scheduler, full_quality.steps, guidance_cutoff, cache_interval)
            settings = reduce_steps_to_fit(with_all_steps, fits)
            if settings and settings != full_quality:
                yield settings


def reduce_steps_to_fit(settings: SamplingSettings, fits: BudgetCheck) -> SamplingSettings | None:
    """Returns the settings with as many of their steps as fit, or None if even one step is too many."""

    def is_over_budget(steps: int) -> bool:
        return not fits(settings._replace(steps=steps))

    # The counts start at 1, so the index of the first that is over budget is also the last count that fits.
    steps = bisect_left(range(1, settings.steps + 1), True, key=is_over_budget)
    if not steps:
        return None
    return settings._replace(steps=steps)
