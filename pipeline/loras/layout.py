"""Where each layer's LoRA factors lie in a graph's inputs.

A LoRA adds `up @ down` to a layer's weight. An input is [batch, rank, width]: each entry of the batch has its own
LoRAs, stacked along the rank and padded with zeros. Along the width lie each layer's `down`, and then each layer's
`up`, transposed.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from typing_extensions import TypedDict

# The rank of an input in a call that has no LoRA for it. Engines may then skip its work. Not all take a rank of 0.
UNUSED_RANK = 1
# Tensor cores need each matrix's sides and address to be multiples of this many values.
ALIGNMENT = 8
MAX_RANK = 512
# The text encoders' factors take hundreds of MB for each chunk of a prompt, so fewer chunks share a call.
LORA_TEXT_BATCH_SIZE = 4
# The host's cache holds this many LoRAs of the full rank, but no more than these bytes.
_HOST_CACHE_LORAS, _HOST_CACHE_BYTES = 256, 10**9


class LoraLayer(NamedTuple):
    """One linear layer or convolution that a LoRA may change."""

    input_name: str
    # [outputs, inputs], and for a convolution the kernel's height and width.
    weight_shape: tuple[int, ...]
    # Ranges along the input's width. A convolution's `down` has its channels last.
    down: slice
    up: slice


class StoredLoraLayout(TypedDict):
    """The keys of LoraLayout in `manifest.json`."""

    max_rank: int
    dtype: str
    inputs: dict[str, dict[str, list[int]]]


@dataclass(frozen=True)
class LoraLayout:
    """The LoRA inputs of one pipeline's graphs."""

    # The most that the ranks of one request's LoRAs may add up to.
    max_rank: int
    # `float16` or `float32`.
    dtype: str
    # For each input, the weight's shape of each of its layers, by a name such as `unet.conv_in`.
    inputs: dict[str, dict[str, list[int]]]

    @cached_property
    def layers(self) -> dict[str, LoraLayer]:
        layers = {}
        for input_name, shapes in self.inputs.items():
            down, up = 0, self.first_up[input_name]
            for name, (outputs, *inputs) in shapes.items():
                down_columns, up_columns = slice(down, down + math.prod(inputs)), slice(up, up + outputs)
                layers[name] = LoraLayer(input_name, (outputs, *inputs), down_columns, up_columns)
                down, up = _aligned(down_columns.stop), _aligned(up_columns.stop)
        return layers

    @cached_property
    def first_up(self) -> dict[str, int]:
        """Where, along each input's width, the layers' `down` factors end and their `up` factors begin."""
        return {
            name: sum(_aligned(math.prod(shape[1:])) for shape in shapes.values())
            for name, shapes in self.inputs.items()
        }

    @cached_property
    def widths(self) -> dict[str, int]:
        """Each input's width, which its last layer decides."""
        return {layer.input_name: _aligned(layer.up.stop) for layer in self.layers.values()}

    @property
    def value_bytes(self) -> int:
        return 2 if self.dtype == "float16" else 4

    @property
    def largest_call_rank(self) -> int:
        return _aligned(self.max_rank)

    def call_rank(self, rank: int) -> int:
        """Returns an input's rank for a call whose LoRAs need this much. Each distinct one costs a GPU a CUDA graph."""
        if not rank:
            return UNUSED_RANK
        power_of_two = 1 << (rank - 1).bit_length()
        return min(max(ALIGNMENT, power_of_two), self.largest_call_rank)

    def inputs_of(self, components: Collection[str]) -> list[str]:
        """Returns the inputs of a graph that is made of these components."""
        return [name for name, shapes in self.inputs.items() if component_of(next(iter(shapes))) in components]

    def device_cache_bytes(self, max_batch: int) -> int:
        """The size of a GPU's cache: enough for a full batch of different LoRAs, on every layer at the full rank."""
        return max_batch * self.max_rank * sum(self.widths.values()) * self.value_bytes

    def host_cache_bytes(self, max_batch: int) -> int:
        usual = min(self.device_cache_bytes(_HOST_CACHE_LORAS), _HOST_CACHE_BYTES)
        return max(usual, self.device_cache_bytes(max_batch))


def component_of(layer: str) -> str:
    return layer.partition(".")[0]


def _aligned(count: int) -> int:
    return count + -count % ALIGNMENT
