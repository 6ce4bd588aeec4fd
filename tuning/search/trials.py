"""Runs trials on a real server: it generates the samples with some settings, and times them."""

import asyncio
import math
import time
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

import numpy as np

from ...client import AsyncClient, InvalidRequestError, Result
from ...client.errors import without_row
from ...runtime.state.cost_estimates import CostEstimates
from .queueing import Goal
from .samples import Sample
from .sampling_settings import SamplingSettings

_MIN_ARRIVALS = 20
_MAX_ARRIVALS = 5000


class TimedResult(NamedTuple):
    """A generated image, and the latency of its request."""

    result: Result
    seconds: float


class TrafficTrial(NamedTuple):
    """The result of sending real traffic at the goal's rate."""

    requests: int
    # The share of the requests that ended within the goal's p95 limit.
    share_in_time: float
    # None if more than one request in twenty was still open when the trial ended.
    p95: float | None

    @property
    def met_goal(self) -> bool:
        return self.share_in_time >= 0.95


class TrialRunner:
    """Sends the search's requests to the server. `concurrency` is how many it takes to keep the queue full."""

    def __init__(self, client: AsyncClient, costs: CostEstimates, samples: list[Sample], concurrency: int) -> None:
        self.samples = samples
        self._client = client
        self._costs = costs
        self._concurrency = concurrency
        self._generated: dict[tuple[SamplingSettings, int], TimedResult] = {}

    def predict_seconds(self, settings: SamplingSettings) -> float:
        """Returns the mean time of a sample according to the server's cost estimates, without generating anything."""
        all_params = [replace(sample.params, **settings.as_inputs()) for sample in self.samples]
        return fmean(sum(self._costs.estimate(params, 0)) for params in all_params)

    async def warm_up(self, settings: SamplingSettings) -> None:
        """Runs a few steps of each sample, since the first call at each size is slow while it sets up memory."""
        few_steps = settings._replace(steps=min(settings.steps, 3), cache_interval=2)
        for index in range(len(self.samples)):
            await self._send(few_steps, index)

    async def generate(self, settings: SamplingSettings, index: int) -> TimedResult:
        """Generates one sample on the idle server. The result is cached."""
        if (settings, index) not in self._generated:
            self._generated[settings, index] = await self._send(settings, index)
        return self._generated[settings, index]

    async def generate_all(self, settings: SamplingSettings) -> list[TimedResult]:
        return [await self.generate(settings, index) for index in range(len(self.samples))]

    async def measure_capacity(self, settings: SamplingSettings, seconds: float) -> float:
        """Returns the throughput in images per minute, with the queue kept full for at least `seconds`."""
        start = time.monotonic()
        sent = 0

        def has_sent_enough() -> bool:
            # The samples differ in size, so each must be sent equally often.
            is_round_complete = sent > 0 and sent % len(self.samples) == 0
            return is_round_complete and time.monotonic() >= start + seconds

        async def keep_sending() -> None:
            nonlocal sent
            while not has_sent_enough():
                sent += 1
                await self._send(settings, sent % len(self.samples))

        await asyncio.gather(*(keep_sending() for _ in range(self._concurrency)))
        return 60 * sent / (time.monotonic() - start)

    async def run_traffic(self, settings: SamplingSettings, goal: Goal, seconds: float) -> TrafficTrial:
        """Sends requests at the goal's rate for about `seconds`, and measures their latency.

        Requests that are still open when the last one has passed the p95 limit are cancelled.
        """
        count = count_arrivals(goal, seconds)
        start = time.monotonic()
        calls = []
        try:
            for number, arrival in enumerate(_poisson_arrivals(count, goal.rate)):
                await asyncio.sleep(start + arrival - time.monotonic())
                calls.append(asyncio.ensure_future(self._send(settings, number % len(self.samples))))
            done, _ = await asyncio.wait(calls, timeout=goal.p95)
        finally:
            for call in calls:
                call.cancel()
            await asyncio.gather(*calls, return_exceptions=True)
        latencies = [call.result().seconds for call in done]
        await self._wait_until_idle()
        return _summarise_traffic(latencies, count, goal)

    async def _send(self, settings: SamplingSettings, index: int) -> TimedResult:
        sample = self.samples[index]
        start = time.monotonic()
        try:
            result = await self._client.generate(**sample.values, **settings.as_inputs())
        except InvalidRequestError as error:
            raise InvalidRequestError(f"{sample.label[:80]}: {without_row(error)}") from error
        return TimedResult(result, time.monotonic() - start)

    async def _wait_until_idle(self) -> None:
        while True:
            status = await self._client.status()
            if not any(pipeline["load"]["queued"] for pipeline in status["pipelines"].values()):
                return
            await asyncio.sleep(0.2)


def count_arrivals(goal: Goal, seconds: float) -> int:
    """Returns how many requests a traffic trial of about `seconds` sends."""
    return min(_MAX_ARRIVALS, max(_MIN_ARRIVALS, round(goal.rate / 60 * seconds)))


def _poisson_arrivals(count: int, rate: float) -> np.ndarray:
    """Returns arrival times in seconds from 0, stretched so that their mean rate per minute is exact."""
    gaps = np.random.default_rng(0).exponential(size=count)
    return (gaps.cumsum() - gaps[0]) / gaps.mean() * 60 / rate


def _summarise_traffic(latencies: list[float], sent: int, goal: Goal) -> TrafficTrial:
    """Computes a trial's result from the latencies of the requests that ended, which may be fewer than were sent."""
    share_in_time = sum(latency <= goal.p95 for latency in latencies) / sent
    rank = math.ceil(0.95 * sent)
    p95 = None
    if len(latencies) >= rank:
        p95 = sorted(latencies)[rank - 1]
    return TrafficTrial(sent, share_in_time, p95)
