"""Predicts a UNet's working memory. The factors are fitted to TensorRT's log, and `make bench-rtx` checks them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from ...pipeline.spec.profiles import Shape

# How many tensors as large as the first layer's output are alive at the peak, by whether that size has attention.
_TENSORRT_COPIES = {True: 22.2, False: 18.4}
# The same in PyTorch, counted on `meta` tensors.
_TORCH_COPIES = {True: 26.1, False: 15.9}
# A ControlNet's outputs are held until the way up, and its first layers work at the image's own size.
_CONTROLNET_FACTOR = 1.6
# TensorRT fuses attention only in fp16, with several heads, each of a size in this range.
FUSED_HEAD_SIZES = range(12, 257)


class AttentionLevel(NamedTuple):
    """The shape of the attention layers at one resolution of the UNet."""

    # How many times the latents' sides have been halved.
    depth: int
    heads: int
    head_size: int


@dataclass(frozen=True)
class UnetSize:
    """The dimensions of a UNet that decide its working memory."""

    # The channels of the first layer's output.
    first_width: int
    attention_levels: frozenset[AttentionLevel]
    # The total width of the keys and values that all its layers make of one token of the prompt.
    text_width: int
    # The tokens in one chunk of a prompt.
    text_length: int

    def tensorrt_bytes(self, shape: Shape, value_bytes: int, has_controlnet: bool) -> float:
        """Predicts TensorRT's scratch memory for one call."""
        positions, tokens = shape.latent_height * shape.latent_width, shape.text_chunks * self.text_length
        # It projects the text for every layer at once, at the start.
        values = positions * self.first_width * _TENSORRT_COPIES[self._attends_at_full_size] + tokens * self.text_width
        if has_controlnet:
            values *= _CONTROLNET_FACTOR
        scores = 0.0
        for depth, heads, head_size in self.attention_levels:
            if value_bytes > 2 or heads == 1 or head_size not in FUSED_HEAD_SIZES:
                queries = -(-shape.latent_height // 2**depth) * -(-shape.latent_width // 2**depth)
                # Unfused attention holds its scores twice: before the softmax, and after it.
                scores = max(scores, 2 * heads * queries * max(queries, tokens))
        return shape.batch_size * (values + scores) * value_bytes

    def torch_bytes(self, shape: Shape, value_bytes: int, has_controlnet: bool) -> float:
        """Predicts PyTorch's working memory for one call.

        It fuses attention in any precision, so it holds no scores.
        """
        values = shape.latent_height * shape.latent_width * self.first_width * _TORCH_COPIES[self._attends_at_full_size]
        if has_controlnet:
            values *= _CONTROLNET_FACTOR
        return shape.batch_size * values * value_bytes

    @property
    def _attends_at_full_size(self) -> bool:
        return any(level.depth == 0 for level in self.attention_levels)


def measure_unet(unet: Any, text_length: int) -> UnetSize:
    deepest = len(unet.down_blocks) - 1
    blocks = [*enumerate(unet.down_blocks), (deepest, unet.mid_block), *enumerate(reversed(unet.up_blocks))]
    levels, text_width = set(), 0
    for depth, block in blocks:
        if not block:
            continue
        for name, layer in block.named_modules():
            if name.endswith(("attn1", "attn2")):
                levels.add(AttentionLevel(depth, layer.heads, layer.inner_dim // layer.heads))
            if name.endswith("attn2"):
                text_width += 2 * layer.inner_dim
    return UnetSize(unet.conv_in.out_channels, frozenset(levels), text_width, text_length)


def cached_layers(unet: Any, controlnet: Any = None) -> list[Any]:
    """Returns the layers that the cached UNet, the graph for `cache_interval`, keeps."""
    last = unet.up_blocks[-1]
    layers = [unet.conv_in, unet.time_embedding, last.resnets[-1], *getattr(last, "attentions", [])[-1:], unet.conv_out]
    if hasattr(unet, "add_embedding"):
        layers.append(unet.add_embedding)
    if controlnet:
        layers += [controlnet.conv_in, controlnet.controlnet_cond_embedding, controlnet.controlnet_down_blocks[0]]
    return layers
