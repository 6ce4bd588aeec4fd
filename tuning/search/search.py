"""Finds the settings that hold the goal with the least loss of quality, and confirms them."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ...client.errors import SdtritonError
from ...client.reporting import Report
from .formatting import figure
from .quality import Quality, compare, mean_quality
from .queueing import Goal, Speed, affordable_share, devices_needed, holds, predict_p95
from .sampling_settings import Choice, choices_within, with_most_steps
from .schemas import Verdict
from .trials import Confirmation, Trials, count_arrivals

# Each time that a choice turns out too slow, the search goes again with less to spend.
_ROUNDS = 4
_LEAST_TIGHTENING = 0.85
_LEAST_DRAWN, _FINALISTS = 4, 3
# When the goal is out of reach: the shares of the full work at which the fastest acceptable choice is sought.
_FALLBACK_SHARES = (0.5, 0.33, 0.22, 0.15)


class Option(NamedTuple):
    choice: Choice
    quality: Quality
    speed: Speed


class Tried(NamedTuple):
    quality: Quality
    pictures: int
    # As a share of the full picture's.
    work: float


@dataclass(frozen=True)
class Finding:
    goal: Goal
    min_psnr: float
    verdict: Verdict
    full: Option
    # If the goal can't be held: the fastest that was found with acceptable quality.
    chosen: Option
    confirmation: Confirmation
    # From a second and longer run, after the choice was made.
    real_capacity: float
    tried: dict[Choice, Tried]

    @property
    def predicted_p95(self) -> float:
        return predict_p95(self.chosen.speed, self.goal.a_minute)

    def devices_for(self, option: Option) -> int | None:
        """A real run has shown that one is not enough, whatever the simulation says."""
        needed = devices_needed(option.speed, self.goal)
        return max(2, needed) if needed and (option is not self.chosen or self.verdict == "can't hold") else needed


class Search:
    def __init__(self, trials: Trials, full: Choice, goal: Goal, min_psnr: float, seconds: float, say: Report) -> None:
        """`seconds` is about how long a round of the search may take, and a real run takes half of that."""
        self._trials, self._full, self._goal, self._min_psnr = trials, full, goal, min_psnr
        self._seconds, self._say = seconds, say
        self._tried: dict[Choice, Tried] = {}

    async def run(self) -> Finding:
        self._say(f"Drawing {len(self._trials.samples)} samples at full quality")
        await self._trials.warm_up(self._full)
        option = full = await self._measure(self._full)
        for rounds_left in range(_ROUNDS, -1, -1):
            if holds(option.speed, self._goal) and (confirmation := await self._confirm(option)).held:
                return await self._conclude(True, full, option, confirmation)
            most = _LEAST_TIGHTENING if option is not full or holds(option.speed, self._goal) else 1
            share = min(most, affordable_share(option.speed, self._goal))
            best = await self._best_within(share * self._trials.work(option.choice)) if rounds_left else None
            if best is None or self._tried[best].quality.psnr < self._min_psnr:
                break
            option = await self._measure(best)
        if (fastest := await self._fastest_acceptable()) != option.choice:
            option = full if fastest == self._full else await self._measure(fastest)
        confirmation = await self._confirm(option)
        return await self._conclude(confirmation.held and holds(option.speed, self._goal), full, option, confirmation)

    async def _best_within(self, work: float) -> Choice | None:
        """Many are judged on two samples, and the best few on all."""
        choices = list(choices_within(self._full, self._fitting(work)))
        self._say(f"Searching {len(choices)} choices with {work / self._trials.work(self._full):.0%} of the work")
        count, stop_at = len(self._trials.samples), time.monotonic() + self._seconds
        first_marks: dict[Choice, float] = {}
        for choice in choices:
            if len(first_marks) >= _LEAST_DRAWN and time.monotonic() > stop_at:
                break
            first_marks[choice] = (await self._judge(choice, sorted({0, count // 2}))).psnr
        finalists = sorted(first_marks, key=lambda choice: -first_marks[choice])[:_FINALISTS]
        marks = {choice: (await self._judge(choice, list(range(count)))).psnr for choice in finalists}
        return max(marks, key=marks.__getitem__, default=None)

    async def _fastest_acceptable(self) -> Choice:
        every, full_work = list(range(len(self._trials.samples))), self._trials.work(self._full)
        for share in _FALLBACK_SHARES:
            families = (Choice(self._full.scheduler, self._full.steps, 0.5, interval) for interval in (1, 2, 3))
            choices = [with_most_steps(family, self._fitting(share * full_work)) for family in families]
            marks = [(await self._judge(choice, every)).psnr for choice in choices if choice]
            if max(marks, default=0) < self._min_psnr:
                break
        acceptable = [
            choice
            for choice, tried in self._tried.items()
            if tried.pictures == len(every) and tried.quality.psnr >= self._min_psnr
        ]
        return min(acceptable, key=self._trials.work, default=self._full)

    def _fitting(self, work: float) -> Callable[[Choice], bool]:
        return lambda choice: self._trials.work(choice) <= work

    async def _judge(self, choice: Choice, indices: list[int]) -> Quality:
        qualities = []
        for index in indices:
            picture, reference = [(await self._trials.draw(each, index)).result for each in (choice, self._full)]
            # It is black, and any settings whose picture is flagged too would match it perfectly.
            if reference.info["flagged"]:
                raise SdtritonError(
                    f"The safety checker flagged the picture for {self._trials.samples[index].label[:80]!r}, so its "
                    "quality can't be judged; leave that input out, or pass another --seed"
                )
            qualities.append(compare(picture.image, reference.image))
        quality, share = mean_quality(qualities), self._trials.work(choice) / self._trials.work(self._full)
        if choice not in self._tried or self._tried[choice].pictures < len(indices):
            self._tried[choice] = Tried(quality, len(indices), share)
        return quality

    async def _measure(self, choice: Choice) -> Option:
        alone = [drawn.seconds for drawn in await self._trials.draw_all(choice)]
        quality = await self._judge(choice, list(range(len(alone))))
        speed = Speed(alone, await self._trials.capacity(choice, self._seconds / 6))
        self._say(
            f"{choice.flags}: {figure(speed.capacity)} pictures a minute" + f", {quality}" * (choice != self._full)
        )
        return Option(choice, quality, speed)

    async def _confirm(self, option: Option) -> Confirmation:
        count, rate = count_arrivals(self._goal, self._seconds / 2), self._goal.a_minute
        self._say(f"Sending {count} requests at {rate:g} a minute, which takes {60 * count / rate:.0f} s")
        return await self._trials.run_at(option.choice, self._goal, self._seconds / 2)

    async def _conclude(self, held: bool, full: Option, chosen: Option, confirmation: Confirmation) -> Finding:
        verdict: Verdict = "can't hold" if not held else "holds" if chosen is full else "holds with settings"
        self._say("Checking the predicted capacity")
        real = await self._trials.capacity(chosen.choice, self._seconds / 3)
        return Finding(self._goal, self._min_psnr, verdict, full, chosen, confirmation, real, self._tried)
