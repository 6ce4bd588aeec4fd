"""What previews add to a request for SD 1.5 at 512 px."""

import os
import time
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import psutil

from sdtriton.client import Client, Preview

from .. import sd15
from . import stopwatch
from .serving import PROMPT, Figures, export, serving
from .step import timing_calls

_EVERY = 5
_REAL_STEPS, _STAND_IN_STEPS, _ROUNDS = 10, 250, 5
# About a fast GPU's step. With none, most previews would be dropped before they had cost anything.
_STAND_IN_SECONDS = 0.02


def measure_previews(folder: Path) -> Figures:
    """A real step varies by far more than a preview takes, so requests are compared with a stand-in for the UNet.

    All the CPU time that a preview adds, in the server and the client, then counts as taken from the real steps.
    """
    repository, count = export(sd15.ensure(folder), folder / "models"), _STAND_IN_STEPS // _EVERY
    with timing_calls() as take_calls, serving(repository) as client:
        take_calls()
        _run(client, _REAL_STEPS, _REAL_STEPS // _EVERY)
        step = median(end - start for start, end in take_calls())
        stand_in = Path(os.environ[stopwatch.LOG_VARIABLE] + stopwatch.STAND_IN_SUFFIX)
        stand_in.write_text(str(_STAND_IN_SECONDS))
        rounds = [[_run(client, _STAND_IN_STEPS, previews) for previews in (count, 0)] for _ in range(_ROUNDS)]
        stand_in.unlink()
    cpu_seconds = median((shown.cpu - plain.cpu) / count for shown, plain in rounds)
    return {
        "a real step, s": step,
        "CPU time of a preview, ms": 1000 * cpu_seconds,
        "a preview every fifth step, % added": 100 * cpu_seconds / (_EVERY * step),
        "with steps of 20 ms, % added": median(100 * (shown.wall / plain.wall - 1) for shown, plain in rounds),
    }


class _Seconds(NamedTuple):
    wall: float
    cpu: float


def _run(client: Client, steps: int, previews: int) -> _Seconds:
    def now() -> _Seconds:
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        return _Seconds(time.monotonic(), sum(sum(each.cpu_times()[:2]) for each in processes))

    received: list[Preview] = []
    inputs: dict[str, Any] = {"previews": previews, "on_preview": received.append} if previews else {}
    start = now()
    client.generate(PROMPT, width=512, height=512, steps=steps, scheduler="euler", **inputs)
    end = now()
    if len(received) != previews:
        raise RuntimeError(f"Only {len(received)} of {previews} previews arrived")
    return _Seconds(end.wall - start.wall, end.cpu - start.cpu)
