"""One model's comparison. A model that is quick enough to be run by the clock also gets the tests of latency."""

import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from sdtriton.hardware.cgroups import usable_cores

from ..results import Results, line
from .figures import difference, summarise
from .plot import plot_latency_over_time
from .servers import running_peer, running_sdtriton
from .setups import NO_TIMEOUT, TORCHSERVE_AS_REPORTED, Setup, setups_to_try
from .steadiness import measure_overload, measure_overtaking
from .traffic import Endpoint, Request, make_requests, run_arrivals, run_callers, send_one

_CALLERS = 8
_FINALISTS = 3
_FINAL_ROUNDS = 5
_FINAL_ROUNDS_WITH_RESTARTS = 3
_MAX_WAIT = 5
_LONGEST_SETUP_SECONDS = 600


class Scale(NamedTuple):
    divisor: float
    steps: int
    # A set-up is run for so many seconds, or else for so many pictures.
    seconds: float = 0
    pictures: int = 0
    goal: float = 0


def compare(model: Path, folder: Path, photos: list[str], scale: Scale, on_gpu: bool, results: Results) -> list[str]:
    bench = _Bench(model, folder, photos, scale)
    ours = results.measure("sdtriton", partial(bench.try_out, None))
    setups = setups_to_try(usable_cores(), on_gpu, is_small=bool(scale.seconds))
    peers = {setup: results.measure(setup.label, partial(bench.try_out, setup)) for setup in setups}
    runs = {setup.label: run for setup, run in peers.items()} | {"sdtriton": ours}
    lines = [f"{'8 callers':<72}{'a minute':>9}{'p95, s':>8}{'failed':>8}{'off by':>8}"]
    for label, run in runs.items():
        off_by = f"{difference(run['picture'], ours['picture'])}/255" if run["picture"] and ours["picture"] else "-"
        lines.append(f"{label:<72}{run['pictures_a_minute']:>9.1f}{run['p95']:>8.2f}{run['failed']:>8}{off_by:>8}")

    ranked = sorted(peers, key=lambda setup: -peers[setup]["pictures_a_minute"])
    finalists = ranked[: _FINALISTS if scale.seconds else 1]
    final_run = bench.run_final if scale.seconds else bench.run_final_with_restarts
    rates = results.measure("the finalists, alternating", partial(final_run, finalists))
    lines += [f"  alternating, {label}: {', '.join(f'{rate:.1f}' for rate in each)}" for label, each in rates.items()]
    best = max(finalists, key=lambda setup: median(rates[setup.label]))
    final = {"peer": median(rates[best.label]), "ours": median(rates[_label(None)])}
    lines += [
        f"The better peer at its best is {best.label}",
        line(
            f"Pictures a minute, {final['ours']:.1f} against {final['peer']:.1f}",
            final["ours"] / final["peer"],
            least=scale.goal,
        ),
    ]
    short = results.measure("a short job behind a long one", bench.overtake)
    lines += [
        line(
            f"4 steps behind 50, {short['behind']:.3g} s against {short['alone']:.3g} s alone",
            short["behind"] / short["alone"],
            most=2,
        ),
        line("Median error of the predicted time, 8 callers", ours["forecast_error"], most=0.2),
    ]
    return lines + (_report_latency(bench, best, final["peer"], results) if scale.seconds else [])


def _report_latency(bench: "_Bench", best: Setup, capacity: float, results: Results) -> list[str]:
    peer, ours = (
        results.measure(f"{_label(setup)}, at 80% of {capacity:.0f}", partial(bench.run_at, setup, 0.8 * capacity))
        for setup in (best, None)
    )
    overload = results.measure("four times our capacity", bench.overload)
    runs = {
        _label(setup): results.measure(
            f"{_label(setup)}, at 4 times {capacity:.0f}", partial(bench.trace, setup, 4 * capacity)
        )
        for setup in (TORCHSERVE_AS_REPORTED, best, None)
    }
    plot = bench.folder / "latency.png"
    plot_latency_over_time(runs, f"{4 * capacity:.0f} requests a minute: four times what the better peer can do", plot)
    return [
        line(
            f"p95 at {0.8 * capacity:.0f} a minute, {ours['p95']:.2f} s against {peer['p95']:.2f} s",
            ours["p95"] / peer["p95"],
            most=0.5,
        ),
        line("  median error of the predicted time", ours["forecast_error"], most=0.2),
        f"At {overload['offered']:.0f} a minute, with --max-wait {_MAX_WAIT}:",
        line(
            f"  output, {overload['output']:.0f} a minute of a peak of {overload['peak']:.0f}",
            overload["output"] / overload["peak"],
            least=0.9,
        ),
        line("  share of the accepted that ended within it", overload["within_max_wait"], least=0.99),
        line("  p99 of a refusal, s", overload["refusal_p99"], most=0.1),
        line("  median error of the predicted time", overload["forecast_error"], most=0.2),
        line("  errors other than refusals", overload["other_errors"]),
        f"Latency over time: {plot}",
    ]


class _Bench:
    """A setup of None is sdtriton, which has none."""

    def __init__(self, model: Path, folder: Path, photos: list[str], scale: Scale) -> None:
        self.folder, self._model, self._photos, self._scale = folder, model, photos, scale
        self._trial = {**next(self._make_requests()), "steps": 2, "strength": 0.5}

    def try_out(self, setup: Setup | None) -> dict[str, Any]:
        with self._running(setup) as server:
            picture = send_one(server, next(self._make_requests())).picture
            self._warm(server)
            return {**self._run_callers(server), "picture": picture}

    def run_final(self, finalists: list[Setup]) -> dict[str, list[float]]:
        """Alternates them, so that a drift in the machine's speed affects all alike. One run can be lucky."""
        with ExitStack() as stack:
            servers = {_label(setup): stack.enter_context(self._running(setup)) for setup in (*finalists, None)}
            rates: dict[str, list[float]] = {label: [] for label in servers}
            for server in servers.values():
                self._warm(server)
            for _ in range(_FINAL_ROUNDS):
                for label, server in servers.items():
                    rates[label].append(self._run_callers(server)["pictures_a_minute"])
        return rates

    def run_final_with_restarts(self, finalists: list[Setup]) -> dict[str, list[float]]:
        """For a model too large to be held by all the servers at once."""
        rates: dict[str, list[float]] = {}
        for setup in [*finalists, None] * _FINAL_ROUNDS_WITH_RESTARTS:
            rates.setdefault(_label(setup), []).append(self.try_out(setup)["pictures_a_minute"])
        return rates

    def run_at(self, setup: Setup | None, a_minute: float) -> dict[str, Any]:
        with self._running(setup) as server:
            self._warm(server)
            return summarise(run_arrivals(server, self._make_requests(), a_minute, 6 * self._scale.seconds, NO_TIMEOUT))

    def trace(self, setup: Setup | None, a_minute: float) -> list[list[float]]:
        with self._running(setup, _MAX_WAIT) as server:
            self._warm(server)
            answers = run_arrivals(server, self._make_requests(), a_minute, 3 * self._scale.seconds, grace=0.01)
        return [[answer.sent, answer.latency, answer.status] for answer in answers]

    def overload(self) -> dict[str, float]:
        with self._running(None, _MAX_WAIT) as server:
            self._warm(server)
            return measure_overload(server, self._make_requests, _MAX_WAIT, self._scale.seconds)

    def overtake(self) -> dict[str, float]:
        with self._running(None) as server:
            return measure_overtaking(server, next(self._make_requests()), rounds=21 if self._scale.seconds else 1)

    def _running(self, setup: Setup | None, max_wait: float = NO_TIMEOUT) -> AbstractContextManager[Endpoint]:
        if setup is None:
            return running_sdtriton(self.folder / "models", max_wait)
        return running_peer(setup, self._model, self.folder.parent, self._trial)

    def _make_requests(self) -> Iterator[Request]:
        return make_requests(self._photos, self._scale.steps)

    def _warm(self, server: Endpoint) -> None:
        if self._scale.seconds:
            run_callers(server, self._make_requests(), _CALLERS, 2)

    def _run_callers(self, server: Endpoint) -> dict[str, Any]:
        queue = itertools.islice(self._make_requests(), self._scale.pictures or None)
        return summarise(run_callers(server, queue, _CALLERS, self._scale.seconds or _LONGEST_SETUP_SECONDS))


def _label(setup: Setup | None) -> str:
    return setup.label if setup else "sdtriton"
