"""Peak memory, in GB of 10^9 bytes."""

import os
import subprocess
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import psutil


def peak_of_command(command: Sequence[str | Path]) -> float:
    """The kernel's own high-water mark, so no spike is missed."""
    _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
    if status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
    return usage.ru_maxrss * 1024 / 1e9


def peak_during(work: Callable[[], object], processes: list[psutil.Process]) -> float:
    """The processes' PSS together, sampled four times a second. Sampling takes time, so time nothing meanwhile."""
    peak = 0
    with ThreadPoolExecutor(1) as pool:
        working = pool.submit(work)
        while not working.done():
            wait([working], 0.25)
            peak = max(peak, sum(process.memory_full_info().pss for process in processes))
        working.result()
    return peak / 1e9
