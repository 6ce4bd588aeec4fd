"""The choices that a memory plan makes."""

from dataclasses import dataclass

from ...pipeline.spec.manifest import Limits
from ...pipeline.spec.profiles import Profile

# The bytes in one value. int8 counts as the fp16 that it is made from, since most of its activations stay in fp16.
VALUE_BYTES = {"fp32": 4, "fp16": 2, "bf16": 2, "int8": 2}


@dataclass(frozen=True)
class ServingSetup:
    """How a pipeline is served: its limits, and each graph's engine, precision and optimization profiles."""

    limits: Limits
    # These three are by graph. A CPU has no profiles.
    engines: dict[str, str]
    precisions: dict[str, str]
    profiles: dict[str, list[Profile]]
    # The graphs that PyTorch runs at the shapes that none of their profiles takes.
    torch_past_profiles: tuple[str, ...] = ()
    # The graphs whose blocks PyTorch holds with 8-bit weights, and those whose weights it keeps off the GPU.
    quantized: tuple[str, ...] = ()
    offloaded: tuple[str, ...] = ()

    def weights_precision(self, graph: str) -> str:
        """Returns the graph's precision as users are told it."""
        return "int8" if graph in self.quantized else self.precisions[graph]
