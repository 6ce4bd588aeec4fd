"""Predicts a diffusion transformer's working memory. `make bench-transformers` checks the figure for TensorRT."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from ...pipeline.models.transformer import DiffusionTransformer
from ...pipeline.spec.profiles import Shape
from .unet import FUSED_HEAD_SIZES

# How many tensors as large as all the tokens are alive at TensorRT's peak.
_TENSORRT_COPIES = 20


@dataclass(frozen=True)
class TransformerSize:
    """The dimensions of a transformer that decide its memory. It has the same methods as UnetSize."""

    architecture: DiffusionTransformer
    heads: int
    # The weights of its blocks' linear layers, which are those that can be held in 8 bits.
    block_weights: int

    def tensorrt_bytes(self, shape: Shape, value_bytes: int, has_controlnet: bool) -> float:
        """Predicts TensorRT's scratch memory for one call."""
        tokens, width = self.architecture.token_count(shape), self.architecture.width
        values = tokens * width * _TENSORRT_COPIES
        if value_bytes > 2 or self.heads == 1 or width // self.heads not in FUSED_HEAD_SIZES:
            # Unfused attention holds its scores twice: before the softmax, and after it.
            values += 2 * self.heads * tokens**2
        return shape.batch_size * values * value_bytes

    def torch_bytes(self, shape: Shape, value_bytes: int, has_controlnet: bool) -> float:
        """Predicts PyTorch's working memory for one call."""
        return self.architecture.denoiser_working_values(shape) * value_bytes


def measure_transformer(model: Any, architecture: DiffusionTransformer) -> TransformerSize:
    blocks = [child for child in model.children() if isinstance(child, nn.ModuleList)]
    layers = [layer for each in blocks for layer in each.modules()]
    heads = next(layer.heads for layer in layers if hasattr(layer, "heads"))
    return TransformerSize(
        architecture, heads, sum(each.weight.numel() for each in layers if isinstance(each, nn.Linear))
    )


def cached_transformer_layers(model: Any, architecture: DiffusionTransformer) -> list[Any]:
    """Returns the layers that the cached transformer, the graph for `cache_interval`, keeps."""
    shallow = [layer for name, layer in model.named_children() if name not in architecture.deep_layers]
    return [*shallow, model.get_submodule(architecture.first_block_name)]
