"""Times a graph at export, to choose its engine and to say whether int8 pays."""

import time

from ...pipeline.engines import Engine
from ...pipeline.engines.device import Device
from ...pipeline.models.architecture import Architecture
from ...pipeline.spec.graph_inputs import sample_inputs
from ...pipeline.spec.profiles import Shape

_LEAST_CALLS = 3
_ENOUGH_SECONDS = 0.3
# Less is within a busy machine's noise.
CLEAR_GAIN = 1.15


def time_graph(
    engine: Engine, graph: str, architecture: Architecture, shape: Shape | None = None, device: Device | None = None
) -> float:
    """The best of a few calls for one picture. By default it is at half the native size, past 256 px."""
    side = architecture.native_width if architecture.native_width <= 256 else architecture.native_width // 2
    latent = side // architecture.vae_scale
    inputs = sample_inputs(
        graph,
        shape or Shape(architecture.cfg_batch_size if graph in architecture.denoisers else 1, latent, latent, 1),
        architecture,
    )
    device = device or Device()
    tensors = {name: device.upload(array) for name, array in inputs.items()}
    times: list[float] = []
    while len(times) < _LEAST_CALLS or sum(times) < _ENOUGH_SECONDS:
        start = time.perf_counter()
        engine.run(tensors)
        device.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def describe_int8_speed(seconds: float, float_seconds: float, float_precision: str) -> str:
    gain = float_seconds / seconds
    if gain >= CLEAR_GAIN:
        return f"int8 runs {gain:.1f} times as fast as {float_precision} here"
    return (
        f"int8 is no faster than {float_precision} here ({gain:.2f} times its speed), and less exact; "
        f"export with --precision {float_precision}"
    )
