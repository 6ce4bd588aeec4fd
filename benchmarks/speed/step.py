"""One guided step at 512 px in fp32, served and in each peer; and what serving adds to it."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median
from unittest.mock import patch

import click

from sdtriton.client import Client
from sdtriton.ops.options import print_progress

from .. import sd15
from ..environments import install
from . import stopwatch
from .serving import PROMPT, Figures, export, serving

_ROUNDS = 3
# An idle UNet gives its memory back, and its first two steps take that again. So those are timed apart.
_FIRST_STEPS, _LATER_STEPS = 2, 2
_OVERHEAD_STEPS, _STAND_IN_STEPS = 4, 300


def measure_step(folder: Path, peer: str) -> Figures:
    """The peers don't all fit in memory at once, so each by itself alternates with the server."""
    model, python, delays = sd15.ensure(folder), sys.executable, []
    if peer == "optimum-intel":
        # It needs an older transformers. It has no use here for a torchvision, which may not suit the torch.
        packages = ["torch==2.13.0", "optimum-intel[diffusers]==2.2.0"]
        unwanted = ["torchvision", "openvino-telemetry"]
        python = str(install(peer, packages, folder, without=unwanted) / "python")
    repository = export(model, folder / "models")
    with (
        _peer(python, peer, model, folder / "sd15-openvino") as step,
        timing_calls() as take_calls,
        serving(repository) as client,
    ):

        def served() -> float:
            take_calls()
            mean, calls = served_step(client), take_calls()
            seconds = (calls[-1][1] - calls[_FIRST_STEPS - 1][1]) / _LATER_STEPS
            delays.append((mean - seconds) * (_FIRST_STEPS + _LATER_STEPS))
            return seconds

        seconds = run_alternately({peer: step, "served": served})
    return {
        f"{peer}, s": seconds[peer],
        "served, s": seconds["served"],
        f"speed against {peer}": seconds[peer] / seconds["served"],
        "added to the first steps after idling, s": median(delays),
    }


def measure_overhead(folder: Path) -> Figures:
    """From the end of one call to the denoiser to the start of the next, at 512 px.

    The real graph leaves the CPU's caches cold. So it is measured again with a stand-in that answers at once.
    """
    repository, figures = export(sd15.ensure(folder), folder / "models"), {}
    with timing_calls() as take_calls, serving(repository) as client:
        stand_in = Path(os.environ[stopwatch.LOG_VARIABLE] + stopwatch.STAND_IN_SUFFIX)
        for graph, steps in (("the real graph", _OVERHEAD_STEPS), ("a stand-in", _STAND_IN_STEPS)):
            for interval in (1, 3):
                take_calls()
                client.generate(PROMPT, width=512, height=512, steps=steps, scheduler="euler", cache_interval=interval)
                gaps = [later[0] - earlier[1] for earlier, later in pairwise(take_calls())]
                figures[f"serving, ms a step with {graph}, cache_interval {interval}"] = 1000 * median(gaps)
            stand_in.touch()
        stand_in.unlink()
    return figures


def served_step(client: Client) -> float:
    """The mean of a short request's steps, the first ones included."""
    steps = _FIRST_STEPS + _LATER_STEPS
    timings = client.generate(PROMPT, width=512, height=512, steps=steps, scheduler="euler").info["timings"]
    return (timings["queue"] + timings["denoise"]) / steps


def run_alternately(contenders: dict[str, Callable[[], float]]) -> Figures:
    """Each one's median, so that a drift in the machine's speed falls on all alike."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for number in range(_ROUNDS):
        for name, step in contenders.items():
            times[name].append(step())
            print_progress(f"Round {number + 1}, {name}: {times[name][-1]:.2f} s")
    return {name: median(each) for name, each in times.items()}


@contextmanager
def timing_calls() -> Iterator[Callable[[], list[list[float]]]]:
    """For a server that starts inside it. Yields what gives each call's start and end, since it was last called."""

    def take_calls() -> list[list[float]]:
        return [list(map(float, row.split())) for row in log.readlines()]

    with tempfile.NamedTemporaryFile("r") as log:
        wrapper = {"SDTRITON_ENGINE_WRAPPER": f"{stopwatch.__file__}:Stopwatch", stopwatch.LOG_VARIABLE: log.name}
        with patch.dict(os.environ, wrapper):
            yield take_calls


@contextmanager
def _peer(python: str, peer: str, model: Path, cache: Path) -> Iterator[Callable[[], float]]:
    command = [python, "-P", str(Path(__file__).with_name("step_peer.py")), peer, str(model), str(cache)]
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
    ) as process:

        def steps(count: int) -> float:
            assert process.stdin and process.stdout
            print("\n" * count, end="", file=process.stdin, flush=True)
            answers = [process.stdout.readline() for _ in range(count)]
            if not all(answers):
                raise click.ClickException(f"{peer} failed; its own error is above")
            return fmean(map(float, answers[-_LATER_STEPS:]))

        try:
            print_progress(f"Loading {peer}")
            steps(2)
            yield partial(steps, 1 + _LATER_STEPS)
        finally:
            process.kill()
