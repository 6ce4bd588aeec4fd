"""Serves SD 1.5's architecture beside diffusers and optimum-intel, and prints each figure beside its goal."""

import signal
from functools import partial

from ..parts import Part, command_for
from .precisions import measure_precisions
from .previews import measure_previews
from .quality import measure_quality
from .request import measure_request
from .serving import measure_export_and_memory
from .step import measure_overhead, measure_step

_PARTS: dict[str, Part] = {
    "memory": measure_export_and_memory,
    **{peer: partial(measure_step, peer=peer) for peer in ("eager", "torch.compile", "optimum-intel")},
    "overhead": measure_overhead,
    "previews": measure_previews,
    "request": measure_request,
    "precisions": measure_precisions,
    "quality": measure_quality,
}
_GOALS = {
    "export peak": (0, 12),
    "server peak, one picture": (0, 6.5),
    "speed against eager": (1.3, 0),
    "speed against optimum-intel": (1.1, 0),
    "speed against": (1, 0),
    "serving, ms a step": (0, 1),
    "a preview every fifth step": (0, 2),
    "difference from diffusers": (0, 2),
    "both optimisations, times": (3, 0),
    "both and a tiny autoencoder, times": (4, 0),
}

main = command_for(_PARTS, _GOALS, "results.json", __doc__)

if __name__ == "__main__":
    # So that the servers are stopped too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    main()
