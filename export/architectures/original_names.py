"""Finds where a tensor of a transformer's original code belongs in diffusers' model."""

from collections.abc import Mapping
from itertools import count, takewhile
from typing import NamedTuple

from .recipe import OriginalNames


class Part(NamedTuple):
    """One of the layers in diffusers that an original layer became."""

    layer: str
    # The original layer's outputs that it has, in its own order.
    rows: list[int]


def split_layers(names: OriginalNames, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, list[Part]]:
    """Returns the parts of each original layer, for a model whose layers' weights have these shapes."""
    block_count = len(list(takewhile(lambda number: any(f".{number}." in name for name in shapes), count())))
    parts = {}
    for original, layers in names.items():
        for number in range(block_count if "{}" in original else 1):
            numbered = [layer.format(number) for layer in layers]
            if all(layer in shapes for layer in numbered):
                parts[original.format(number)] = _parts(numbered, shapes)
    return parts


def _parts(layers: list[str], shapes: Mapping[str, tuple[int, ...]]) -> list[Part]:
    parts, start = [], 0
    for layer in layers:
        outputs, *inputs = shapes[layer]
        rows = list(range(start, start + outputs))
        # Of a norm's two modulations, the original has the shift first, and diffusers the scale.
        if layer.endswith(("norm_out.linear", "norm1_context.linear")) and outputs == 2 * inputs[0]:
            rows = rows[outputs // 2 :] + rows[: outputs // 2]
        parts.append(Part(layer, rows))
        start += outputs
    return parts
