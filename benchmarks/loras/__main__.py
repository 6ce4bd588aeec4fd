"""Measures what LoRAs per request cost in time and memory, and prints each figure beside its goal."""

import signal

from ..parts import command_for
from .memory import measure_memory
from .step import measure_step
from .throughput import measure_throughput

_PARTS = {"step": measure_step, "memory": measure_memory, "throughput": measure_throughput}
_GOALS = {
    "no LoRA, times the plain step": (0, 1.02),
    "a LoRA, times the plain step": (0, 1.1),
    "growth, as a share of the cache": (0, 1),
    "times diffusers' throughput": (3, 0),
}

main = command_for(_PARTS, _GOALS, "loras.json", __doc__)

if __name__ == "__main__":
    # So that the servers are stopped too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    main()
