"""The graphs of a diffusion transformer in PyTorch, and the tensor operations that the architectures share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..engines import OUTPUT, OUTPUT_AND_FEATURES
from .modules import GraphModule
from .transformer import Hidden, Rotary


class TextEncoder(GraphModule):
    """All the model's text encoders."""

    def forward(self, token_ids: Tensor) -> Tensor:
        lengths = [each.length for each in self.architecture.prompt_formats]
        return self.architecture.encode_text(self.models, token_ids.split(lengths, dim=1)).float()


class Transformer(GraphModule):
    """The whole transformer. Its `features` are what the deep blocks add to the first block's tokens."""

    output_names: tuple[str, ...] = OUTPUT_AND_FEATURES

    def __init__(self, name: str, architecture: Any, model: Any) -> None:
        super().__init__(name, architecture, model)
        architecture.adapt_transformer(model)

    def forward(self, *tensors: Tensor) -> Any:
        inputs = dict(zip(self.input_names, tensors, strict=True))
        hidden, shallow = self._first_block(inputs)
        deep = self.architecture.deep_blocks(self.model, hidden, inputs)
        features = first_tokens(deep, shallow.shape[1]).float() - shallow
        # By way of the features, so that the cached graph can be cut from this one.
        return self._output(shallow + features, hidden, inputs["sample"]), features

    def _first_block(self, inputs: dict[str, Tensor]) -> tuple[Hidden, Tensor]:
        # The large weights may be held in another type than the model computes in, but a norm's never are.
        dtype = next(weight.dtype for weight in self.model.parameters() if weight.ndim == 1)
        hidden = self.architecture.first_block(self.model, inputs, dtype)
        rows, columns = (side // self.architecture.patch_size for side in inputs["sample"].shape[2:])
        return hidden, first_tokens(hidden.image, rows * columns).float()

    def _output(self, patches: Tensor, hidden: Hidden, sample: Tensor) -> Tensor:
        return self.architecture.output_layer(self.model, patches.to(hidden.image.dtype), hidden.time, sample)


class CachedTransformer(Transformer):
    """The first block and the output layer, around the features of an earlier step."""

    output_names = OUTPUT

    def forward(self, *tensors: Tensor) -> Any:
        inputs = dict(zip(self.input_names, tensors, strict=True))
        hidden, shallow = self._first_block(inputs)
        return self._output(shallow + inputs["features"], hidden, inputs["sample"])


class VaeEncoder(GraphModule):
    def forward(self, pixels: Tensor) -> Tensor:
        return self.architecture.encode_pixels(self.model, pixels.to(self.model.dtype)).float()


class VaeDecoder(GraphModule):
    def forward(self, latents: Tensor) -> Tensor:
        return self.architecture.decode_latents(self.model, latents.to(self.model.dtype)).float()


MODULES: dict[str, type[GraphModule]] = {
    "text_encoder": TextEncoder,
    "transformer": Transformer,
    "transformer_cached": CachedTransformer,
    "vae_encoder": VaeEncoder,
    "vae_decoder": VaeDecoder,
}


def first_tokens(tokens: Tensor, count: int) -> Tensor:
    return tokens.narrow(1, 0, count)


def with_pooled(text: Tensor, pooled: Tensor) -> Tensor:
    """Appends a prompt's pooled embedding as one more token, so that the text encoder's graph has a single output."""
    return torch.cat([text, functional.pad(pooled, (0, text.shape[2] - pooled.shape[1]))[:, None]], dim=1)


def to_patches(latents: Tensor, size: int, channels_last: bool) -> Tensor:
    """From [batch, channels, height, width] to a token for each patch. Its channels vary fastest, or else slowest."""
    batch_size, channels, height, width = latents.shape
    split = latents.reshape(batch_size, channels, height // size, size, width // size, size)
    order = (0, 2, 4, 3, 5, 1) if channels_last else (0, 2, 4, 1, 3, 5)
    return split.permute(order).reshape(batch_size, -1, channels * size * size)


def from_patches(patches: Tensor, like: Tensor, size: int, channels_last: bool) -> Tensor:
    """The inverse of `to_patches`, in fp32."""
    batch_size, channels, height, width = like.shape
    grid = patches.float().reshape(batch_size, height // size, width // size, -1)
    if channels_last:
        split = grid.unflatten(3, (size, size, channels)).permute(0, 5, 1, 3, 2, 4)
    else:
        split = grid.unflatten(3, (channels, size, size)).permute(0, 3, 1, 4, 2, 5)
    return split.flatten(4).flatten(2, 3)


def patch_positions(latents: Tensor, size: int) -> Tensor:
    """Returns each patch's row and column, as [patches, 2] in fp32."""
    height, width = (side // size for side in latents.shape[2:])
    rows, columns = (torch.arange(count, device=latents.device).float() for count in (height, width))
    return torch.stack([rows[:, None].expand(height, width), columns.expand(height, width)], dim=2).flatten(0, 1)


def rotary_embedding(positions: Tensor, axis_widths: Sequence[int], theta: float) -> Rotary:
    """From positions [..., axes] to the rotation of each pair of a head's channels, which the axes share out.

    diffusers computes the angles in fp64, which TensorRT lacks.
    """
    angles = []
    for axis, width in enumerate(axis_widths):
        pairs = torch.arange(width, device=positions.device) // 2
        angles.append(positions[..., axis, None] * theta ** (pairs.float() * (-2 / width)))
    joined = torch.cat(angles, dim=-1)
    return joined.cos(), joined.sin()
