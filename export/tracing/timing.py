"""Times a graph at export, to choose its engine and to say whether int8 pays."""

import time

from ...pipeline.engines import Engine
from ...pipeline.engines.device import Device
from ...pipeline.models.architecture import Architecture
from ...pipeline.spec.graph_inputs import sample_inputs
from ...pipeline.spec.profiles import Shape

_LEAST_CALLS = 3
_ENOUGH_SECONDS = 0.3
# A smaller speed-up than this is within a busy machine's noise.
CLEAR_GAIN = 1.15


def time_graph(
    engine: Engine, graph: str, architecture: Architecture, shape: Shape | None = None, device: Device | None = None
) -> float:
    """Returns the seconds of the fastest of a few calls.

    The default shape is one image at the native size, or at half of it if that is over 256 px.
    """
    inputs = sample_inputs(graph, shape or _default_shape(graph, architecture), architecture)
    device = device or Device()
    tensors = {name: device.upload(array) for name, array in inputs.items()}
    times: list[float] = []
    while len(times) < _LEAST_CALLS or sum(times) < _ENOUGH_SECONDS:
        start = time.perf_counter()
        engine.run(tensors)
        device.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def _default_shape(graph: str, architecture: Architecture) -> Shape:
    side = architecture.native_width
    if side > 256:
        side //= 2
    latent_side = side // architecture.vae_scale
    batch_size = architecture.cfg_batch_size if graph in architecture.denoisers else 1
    return Shape(batch_size, latent_side, latent_side, 1)


def describe_int8_speed(seconds: float, float_seconds: float, float_precision: str) -> str:
    """Tells the user whether int8 is clearly faster than the float graph on this machine."""
    gain = float_seconds / seconds
    if gain >= CLEAR_GAIN:
        return f"int8 runs {gain:.1f} times as fast as {float_precision} here"
    return (
        f"int8 is no faster than {float_precision} here ({gain:.2f} times its speed), and less exact; "
        f"export with --precision {float_precision}"
    )
