"""Measures how the cores that the server runs on are being used."""

import os
from contextlib import suppress
from typing import NamedTuple

import psutil

from ...hardware.cgroups import throttled_seconds


class CpuSeconds(NamedTuple):
    """Running totals of CPU time, by who used it."""

    server: float
    # Other programs, and other virtual machines.
    others: float
    idle: float
    # While a container's limit held the server back.
    throttled: float


def read_cpu_seconds(server: list[psutil.Process]) -> CpuSeconds:
    ours = 0.0
    for process in server:
        with suppress(psutil.Error):
            # With its children that have ended, so that the total doesn't fall when a pipeline is unloaded.
            ours += sum(process.cpu_times()[:4])
    allowed = os.sched_getaffinity(0)
    cores = [times for core, times in enumerate(psutil.cpu_times(percpu=True)) if core in allowed]
    busy = sum(core.user + core.nice + core.system + core.irq + core.softirq + core.steal for core in cores)
    return CpuSeconds(ours, busy - ours, sum(core.idle + core.iowait for core in cores), throttled_seconds())
