"""Real runs on the server, with the samples and one choice of settings."""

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
from .sampling_settings import Choice

_LEAST_ARRIVALS, _MOST_ARRIVALS = 20, 5000


class Drawn(NamedTuple):
    result: Result
    seconds: float


class Confirmation(NamedTuple):
    requests: int
    # The share that ended within the goal's p95.
    in_time: float
    # None if more than one in twenty was still open when the run ended.
    p95: float | None

    @property
    def held(self) -> bool:
        return self.in_time >= 0.95


class Trials:
    def __init__(self, client: AsyncClient, costs: CostEstimates, samples: list[Sample], callers: int) -> None:
        self.samples = samples
        self._client, self._costs, self._callers = client, costs, callers
        self._drawn: dict[tuple[Choice, int], Drawn] = {}

    def work(self, choice: Choice) -> float:
        """A sample's mean seconds, by the costs that the server has measured and learned. Nothing is drawn."""
        all_params = (replace(sample.params, **choice._asdict()) for sample in self.samples)
        return fmean(sum(self._costs.estimate(params, 0)) for params in all_params)

    async def warm_up(self, choice: Choice) -> None:
        """A size's first call sets up its memory."""
        for index in range(len(self.samples)):
            await self._send(choice._replace(steps=min(choice.steps, 3), cache_interval=2), index)

    async def draw(self, choice: Choice, index: int) -> Drawn:
        """On the idle server, and only once."""
        if (choice, index) not in self._drawn:
            self._drawn[choice, index] = await self._send(choice, index)
        return self._drawn[choice, index]

    async def draw_all(self, choice: Choice) -> list[Drawn]:
        return [await self.draw(choice, index) for index in range(len(self.samples))]

    async def capacity(self, choice: Choice, seconds: float) -> float:
        """Pictures a minute with the queue kept full, over whole rounds of the samples."""
        start, sent = time.monotonic(), 0

        async def call() -> None:
            nonlocal sent
            while sent % len(self.samples) or not sent or time.monotonic() < start + seconds:
                sent += 1
                await self._send(choice, sent % len(self.samples))

        await asyncio.gather(*(call() for _ in range(self._callers)))
        return 60 * sent / (time.monotonic() - start)

    async def run_at(self, choice: Choice, goal: Goal, seconds: float) -> Confirmation:
        """Poisson arrivals, stretched to make the rate exact. What is open once the last is late gets cancelled."""
        count = count_arrivals(goal, seconds)
        gaps = np.random.default_rng(0).exponential(size=count)
        start, calls = time.monotonic(), []
        try:
            for number, due in enumerate((gaps.cumsum() - gaps[0]) / gaps.mean() * 60 / goal.a_minute):
                await asyncio.sleep(start + due - time.monotonic())
                calls.append(asyncio.ensure_future(self._send(choice, number % len(self.samples))))
            done, _ = await asyncio.wait(calls, timeout=goal.p95)
        finally:
            for call in calls:
                call.cancel()
            await asyncio.gather(*calls, return_exceptions=True)
        latencies, rank = sorted(call.result().seconds for call in done), math.ceil(0.95 * count)
        in_time = sum(latency <= goal.p95 for latency in latencies) / count
        await self._wait_until_idle()
        return Confirmation(count, in_time, latencies[rank - 1] if len(latencies) >= rank else None)

    async def _send(self, choice: Choice, index: int) -> Drawn:
        start = time.monotonic()
        try:
            result = await self._client.generate(**self.samples[index].values, **choice._asdict())
        except InvalidRequestError as error:
            raise InvalidRequestError(f"{self.samples[index].label[:80]}: {without_row(error)}") from error
        return Drawn(result, time.monotonic() - start)

    async def _wait_until_idle(self) -> None:
        while any(each["load"]["queued"] for each in (await self._client.status())["pipelines"].values()):
            await asyncio.sleep(0.2)


def count_arrivals(goal: Goal, seconds: float) -> int:
    return min(_MOST_ARRIVALS, max(_LEAST_ARRIVALS, round(goal.a_minute / 60 * seconds)))
