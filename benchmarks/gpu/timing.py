"""Times a contender, and asks the driver how busy the GPU was meanwhile."""

import shutil
import signal
import statistics
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch

from .requests import Request

# It draws them all, as quickly as it can.
Draw = Callable[[Sequence[Request]], Sequence[np.ndarray]]

# Enough to compile, and to capture a CUDA graph.
_WARM_UP_STEPS = 5
_SAMPLE_MILLISECONDS = 100
# The driver's figure is of up to the last second, so these are partly of the time before.
_EARLY_SAMPLES = 1000 // _SAMPLE_MILLISECONDS


def time_pictures(
    draw: Draw, requests: Sequence[Request], device: torch.device, least_seconds: float
) -> tuple[float, float | None]:
    """The seconds a picture in the best round, since all else can only add to it; and the busy share in all rounds."""
    draw([replace(request, steps=min(request.steps, _WARM_UP_STEPS)) for request in requests])
    times: list[float] = []
    with BusyMeter(_uuid_of(device)) as meter:
        while len(times) < 2 or sum(times) < least_seconds:
            # New prompts, or the worker would have them cached.
            fresh = [replace(each, prompt=f"{len(times)} {each.seed} {each.prompt}") for each in requests]
            start = time.perf_counter()
            draw(fresh)
            times.append(time.perf_counter() - start)
    return min(times) / len(requests), meter.share


class BusyMeter:
    """The share of the time in which a kernel was running, by `nvidia-smi`. None where that can't say."""

    def __init__(self, gpu: str | None) -> None:
        self._gpu = gpu
        self._sampler: subprocess.Popen[str] | None = None
        self.share: float | None = None

    def __enter__(self) -> "BusyMeter":
        if self._gpu and shutil.which("nvidia-smi"):
            query = ["--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
            command = ["nvidia-smi", f"--id={self._gpu}", *query, f"--loop-ms={_SAMPLE_MILLISECONDS}"]
            self._sampler = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._sampler:
            return
        # As Ctrl-C, its documented end, so that it writes out what it has buffered.
        self._sampler.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            self._sampler.wait(2)
        self._sampler.kill()
        lines = self._sampler.communicate()[0].splitlines()
        if samples := [int(line) for line in lines[_EARLY_SAMPLES:] if line.strip().isdigit()]:
            self.share = statistics.mean(samples) / 100


def _uuid_of(device: torch.device) -> str | None:
    """`nvidia-smi` numbers GPUs in its own way."""
    if device.type != "cuda":
        return None
    return f"GPU-{torch.cuda.get_device_properties(device).uuid}"
