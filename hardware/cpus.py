"""How many threads are worth running here."""

import os

from .cgroups import usable_cores


def cpu_cores() -> int:
    """The physical cores that this process may use."""
    import psutil

    return min(usable_cores(), psutil.cpu_count(logical=False) or os.cpu_count() or 1)


def max_concurrent_cpu_calls() -> int:
    """How many calls to the graphs may overlap on a CPU. Past four, the worker's own Python can't feed them."""
    return min(4, cpu_cores())
