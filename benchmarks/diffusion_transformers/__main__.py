"""Measures the diffusion transformers, and prints each figure beside its goal.

It takes about 50 minutes on two cores, 20 GB of memory and 20 GB of disk.
"""

import signal

from ..parts import command_for
from .quality import measure_quality
from .sd35 import measure_caching, measure_memory, measure_step
from .tensorrt import measure_builds

_PARTS = {
    "memory": measure_memory,
    "step": measure_step,
    "caching": measure_caching,
    "quality": measure_quality,
    "tensorrt": measure_builds,
}
_GOALS = {
    "peak": (0, 14),
    "speed against diffusers": (1, 0),
    "times the exact request, cache_interval 3": (1.8, 0),
    "points lost": (0, 2),
    "planned over logged": (1, 0),
}

main = command_for(_PARTS, _GOALS, "transformers.json", __doc__)

if __name__ == "__main__":
    # So that the servers are stopped too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    main()
