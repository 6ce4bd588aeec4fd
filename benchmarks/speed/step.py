"""One guided step at 512 px in fp32, served and in each peer; and what serving adds to it."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median

import click

from sdtriton.client import Client
from sdtriton.ops.options import tell

from .. import sd15
from ..environments import install
from .serving import PROMPT, Figures, export, serving

_ROUNDS = 3
# An idle UNet gives its memory back, and its first two steps take that again. So those are timed apart.
_FIRST_STEPS, _LATER_STEPS = 2, 2
# For the end of the UNet's model.py: notes when the engine starts and ends each call.
_STOPWATCH = """
    def initialize(self, args):
        import time

        super().initialize(args)
        run, log = self._engine.run, open({log!r}, "a", buffering=1)

        def timed(inputs, wanted):
            start = time.monotonic()
            outputs = run(inputs, wanted)
            print(start, time.monotonic(), file=log)
            return outputs

        self._engine.run = timed
"""


def measure_step(folder: Path) -> Figures:
    """The peers don't all fit in memory at once, so each in turn takes turns with the server."""
    model, figures = sd15.ensure(folder), {}
    # optimum-intel needs an older transformers. It has no use here for a torchvision, which may not suit the torch.
    packages, unwanted = ["torch==2.13.0", "optimum-intel[diffusers]==2.2.0"], ["torchvision", "openvino-telemetry"]
    own_python = install("optimum-intel", packages, folder, constrained=False, without=unwanted) / "python"
    pythons = {"eager": sys.executable, "torch.compile": sys.executable, "optimum-intel": str(own_python)}
    with _with_stopwatch(export(model, folder / "models")) as (repository, log), serving(repository) as client:
        gaps: list[float] = []
        delays: list[float] = []

        def served() -> float:
            log.write_text("")
            mean, steps = served_step(client), _FIRST_STEPS + _LATER_STEPS
            calls = [list(map(float, row.split())) for row in log.read_text().splitlines()]
            gaps.extend(later[0] - earlier[1] for earlier, later in pairwise(calls))
            seconds = (calls[-1][1] - calls[_FIRST_STEPS - 1][1]) / _LATER_STEPS
            delays.append((mean - seconds) * steps)
            return seconds

        for peer, python in pythons.items():
            with _peer(python, peer, model, folder / "sd15-openvino") as step:
                seconds = take_turns({peer: step, "served": served})
            figures[f"{peer}, s"], figures[f"served beside {peer}, s"] = seconds[peer], seconds["served"]
            figures[f"speed against {peer}"] = seconds[peer] / seconds["served"]
    return {
        **figures,
        "added to the first steps after idling, s": median(delays),
        "serving, ms a step": 1000 * median(gaps),
    }


def served_step(client: Client) -> float:
    """The mean of a short request's steps, the first ones included."""
    steps = _FIRST_STEPS + _LATER_STEPS
    timings = client.generate(PROMPT, width=512, height=512, steps=steps, scheduler="euler").info["timings"]
    return (timings["queue"] + timings["denoise"]) / steps


def take_turns(contenders: dict[str, Callable[[], float]]) -> Figures:
    """Each one's median, so that a drift in the machine's speed falls on all alike."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for number in range(_ROUNDS):
        for name, step in contenders.items():
            times[name].append(step())
            tell(f"Round {number + 1}, {name}: {times[name][-1]:.2f} s")
    return {name: median(each) for name, each in times.items()}


@contextmanager
def _with_stopwatch(repository: Path) -> Iterator[tuple[Path, Path]]:
    with tempfile.TemporaryDirectory(dir=repository.parent) as scratch:
        copy = shutil.copytree(repository, Path(scratch, "models"), copy_function=os.link)
        log, code = Path(scratch, "calls").resolve(), copy / "sd_unet/1/model.py"
        text = code.read_text()
        code.unlink()
        code.write_text(text + _STOPWATCH.format(log=str(log)))
        yield copy, log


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
            tell(f"Loading {peer}")
            steps(2)
            yield partial(steps, 1 + _LATER_STEPS)
        finally:
            process.kill()
