"""The search for the settings that meet the goal with the least loss of quality.

It starts at full quality. While the present candidate misses the goal, it works out how much time an image may take,
and measures the best-looking settings within that budget. A candidate wins when it meets the goal both in the queue
simulation and under real traffic.
"""

import time
from collections.abc import Sequence

from ...client.errors import SdtritonError
from ...client.reporting import Report
from .formatting import format_number
from .quality import Quality, compare_results, mean_quality
from .queueing import Goal, Performance, max_time_factor, meets_goal
from .results import Candidate, QualityScore, SearchResult
from .sampling_settings import (
    ANY_CHOICES,
    BudgetCheck,
    Choices,
    SamplingSettings,
    reduce_steps_to_fit,
    settings_within_budget,
)
from .schemas import Verdict
from .trials import TrafficTrial, TrialRunner, count_arrivals

# Each time that a candidate turns out too slow, the search runs another round with a smaller budget.
_MAX_ROUNDS = 4
# That budget is at most this share of the candidate's time, so that each round makes progress.
_RETRY_TIME_FACTOR = 0.85
# A round screens at least this many settings, even if its time is up, and scores the finalists on every sample.
_MIN_SCREENED = 4
_FINALISTS = 3
# If the goal is out of reach, the fastest acceptable settings are sought at these shares of the full-quality time.
_FALLBACK_TIME_FACTORS = (0.5, 0.33, 0.22, 0.15)


class Search:
    """One search. A round takes about `round_seconds`, and each timed trial takes a fraction of that."""

    def __init__(
        self,
        trials: TrialRunner,
        full_quality: SamplingSettings,
        goal: Goal,
        min_psnr: float,
        round_seconds: float,
        report: Report,
        choices: Choices = ANY_CHOICES,
    ) -> None:
        self._choices = choices
        self._trials = trials
        self._full_quality = full_quality
        self._goal = goal
        self._min_psnr = min_psnr
        self._round_seconds = round_seconds
        self._report = report
        self._all_samples = range(len(trials.samples))
        self._scores: dict[SamplingSettings, QualityScore] = {}

    async def run(self) -> SearchResult:
        self._report(f"Generating {len(self._all_samples)} samples at full quality")
        await self._trials.warm_up(self._full_quality)
        baseline = await self._measure(self._full_quality)
        candidate = baseline
        for rounds_done in range(_MAX_ROUNDS + 1):
            if meets_goal(candidate.performance, self._goal):
                traffic_trial = await self._run_traffic(candidate)
                if traffic_trial.met_goal:
                    return await self._conclude(baseline, candidate, traffic_trial)
            if rounds_done == _MAX_ROUNDS:
                break
            best = await self._best_within(self._next_budget(candidate))
            if best is None or self._scores[best].quality.psnr < self._min_psnr:
                break
            candidate = await self._measure(best)
        return await self._settle_for_fastest(baseline, candidate)

    def _next_budget(self, too_slow: Candidate) -> float:
        """Returns the seconds that an image may take in the next round."""
        factor = max_time_factor(too_slow.performance, self._goal)
        # A prediction has proved too hopeful if an earlier round chose this candidate, or if only real traffic failed.
        if too_slow.settings != self._full_quality or meets_goal(too_slow.performance, self._goal):
            factor = min(factor, _RETRY_TIME_FACTOR)
        return factor * self._trials.predict_seconds(too_slow.settings)

    async def _best_within(self, budget_seconds: float) -> SamplingSettings | None:
        """Returns the best-looking settings within the budget, or None if none fit."""
        affordable = list(settings_within_budget(self._full_quality, self._budget_check(budget_seconds), self._choices))
        share = budget_seconds / self._trials.predict_seconds(self._full_quality)
        self._report(f"Searching {len(affordable)} choices with {share:.0%} of the work")
        psnr = {}
        for settings in await self._screen(affordable):
            psnr[settings] = (await self._score(settings, self._all_samples)).psnr
        return max(psnr, key=lambda settings: psnr[settings], default=None)

    async def _screen(self, affordable: list[SamplingSettings]) -> list[SamplingSettings]:
        """Scores as many settings as the round has time for, on two samples only, and returns the best few."""
        first_and_middle = sorted({0, len(self._all_samples) // 2})
        stop_at = time.monotonic() + self._round_seconds
        psnr: dict[SamplingSettings, float] = {}
        for settings in affordable:
            if len(psnr) >= _MIN_SCREENED and time.monotonic() > stop_at:
                break
            psnr[settings] = (await self._score(settings, first_and_middle)).psnr
        return sorted(psnr, key=lambda settings: psnr[settings], reverse=True)[:_FINALISTS]

    async def _settle_for_fastest(self, baseline: Candidate, last_measured: Candidate) -> SearchResult:
        """Ends a search whose rounds did not meet the goal, with the fastest settings of acceptable quality."""
        fastest = await self._fastest_acceptable()
        if fastest == last_measured.settings:
            chosen = last_measured
        elif fastest == baseline.settings:
            chosen = baseline
        else:
            chosen = await self._measure(fastest)
        return await self._conclude(baseline, chosen, await self._run_traffic(chosen))

    async def _fastest_acceptable(self) -> SamplingSettings:
        """Tries ever faster settings until the quality is too low, and returns the fastest that were good enough."""
        full_seconds = self._trials.predict_seconds(self._full_quality)
        for factor in _FALLBACK_TIME_FACTORS:
            fits = self._budget_check(factor * full_seconds)
            psnrs = []
            for cache_interval in (1, 2, 3):
                with_all_steps = self._full_quality._replace(guidance_cutoff=0.5, cache_interval=cache_interval)
                if settings := reduce_steps_to_fit(with_all_steps, fits):
                    psnrs.append((await self._score(settings, self._all_samples)).psnr)
            if max(psnrs, default=0) < self._min_psnr:
                break
        acceptable = [
            settings
            for settings, score in self._scores.items()
            if score.sample_count == len(self._all_samples) and score.quality.psnr >= self._min_psnr
        ]
        return min(acceptable, key=self._trials.predict_seconds, default=self._full_quality)

    def _budget_check(self, budget_seconds: float) -> BudgetCheck:
        return lambda settings: self._trials.predict_seconds(settings) <= budget_seconds

    async def _score(self, settings: SamplingSettings, indices: Sequence[int]) -> Quality:
        """Returns the mean quality on these samples. The score that covers the most samples is kept for the report."""
        quality = mean_quality([await self._compare_with_full_quality(settings, index) for index in indices])
        relative_time = self._trials.predict_seconds(settings) / self._trials.predict_seconds(self._full_quality)
        if settings not in self._scores or self._scores[settings].sample_count < len(indices):
            self._scores[settings] = QualityScore(quality, len(indices), relative_time)
        return quality

    async def _compare_with_full_quality(self, settings: SamplingSettings, index: int) -> Quality:
        generated = (await self._trials.generate(settings, index)).result
        reference = (await self._trials.generate(self._full_quality, index)).result
        # A flagged image is black, so any settings whose image is flagged too would match it perfectly.
        if reference.info["flagged"]:
            raise SdtritonError(
                f"The safety checker flagged the picture for {self._trials.samples[index].label[:80]!r}, so its "
                "quality can't be judged; leave that input out, or pass another --seed"
            )
        return compare_results(generated, reference)

    async def _measure(self, settings: SamplingSettings) -> Candidate:
        """Measures the settings' idle latency, quality and capacity."""
        idle_latencies = [timed.seconds for timed in await self._trials.generate_all(settings)]
        quality = await self._score(settings, self._all_samples)
        capacity = await self._trials.measure_capacity(settings, self._round_seconds / 6)
        line = f"{settings.as_flags()}: {format_number(capacity)} pictures a minute"
        if settings != self._full_quality:
            line += f", {quality}"
        self._report(line)
        return Candidate(settings, quality, Performance(idle_latencies, capacity))

    async def _run_traffic(self, candidate: Candidate) -> TrafficTrial:
        seconds = self._round_seconds / 2
        count = count_arrivals(self._goal, seconds)
        rate = self._goal.rate
        self._report(f"Sending {count} requests at {rate:g} a minute, which takes {60 * count / rate:.0f} s")
        return await self._trials.run_traffic(candidate.settings, self._goal, seconds)

    async def _conclude(self, baseline: Candidate, chosen: Candidate, traffic_trial: TrafficTrial) -> SearchResult:
        """Gives the verdict, and measures the chosen settings' capacity once more."""
        verdict: Verdict
        if not (traffic_trial.met_goal and meets_goal(chosen.performance, self._goal)):
            verdict = "can't hold"
        elif chosen is baseline:
            verdict = "holds"
        else:
            verdict = "holds with settings"
        self._report("Checking the predicted capacity")
        return SearchResult(
            goal=self._goal,
            min_psnr=self._min_psnr,
            verdict=verdict,
            full_quality=baseline,
            chosen=chosen,
            traffic_trial=traffic_trial,
            confirmed_capacity=await self._trials.measure_capacity(chosen.settings, self._round_seconds / 3),
            scores=self._scores,
        )
