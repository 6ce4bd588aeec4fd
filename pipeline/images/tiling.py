"""Takes an image through the VAE, whole or in overlapping tiles that are blended as diffusers blends them."""

import torch
from torch import Tensor

from ..calls import GraphCall, GraphCalls
from .tiles import spans, stride_of


def run_vae(graph: str, input_name: str, tensor: Tensor, tile: int | None) -> GraphCalls:
    """Yields the calls for one image's pixels or latents, and returns the output. `tile` is in the same units."""
    if not tile:
        return (yield GraphCall(graph, {input_name: tensor}))["output"]
    stride = stride_of(tile)
    above: list[Tensor] = []
    bands = []
    for down in spans(tensor.shape[2], tile):
        row: list[Tensor] = []
        for column, across in enumerate(spans(tensor.shape[3], tile)):
            piece = tensor[..., down, across]
            output = (yield GraphCall(graph, {input_name: piece}))["output"]
            kept, overlap = (side * output.shape[3] // piece.shape[3] for side in (stride, tile - stride))
            if above:
                _fade_in(output.swapaxes(2, 3), above[column].swapaxes(2, 3), overlap)
            if row:
                _fade_in(output, row[-1], overlap)
            row.append(output)
        bands.append(torch.cat([output[..., :kept, :kept] for output in row], dim=3))
        above = row
    return torch.cat(bands, dim=2)


def _fade_in(tile: Tensor, before: Tensor, overlap: int) -> None:
    """Blends the start of a tile with the end of the one before it, in place, along the last axis."""
    overlap = min(overlap, tile.shape[-1], before.shape[-1])
    share = torch.arange(overlap, device=tile.device) / overlap
    tile[..., :overlap] = before[..., -overlap:] * (1 - share) + tile[..., :overlap] * share
