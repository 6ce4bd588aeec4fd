"""Measures a pipeline's models from their configs alone, without loading any weights."""

import math
from dataclasses import dataclass
from typing import Any

from ...pipeline.models.architecture import Architecture
from ...pipeline.models.transformer import DiffusionTransformer, is_huge_component
from ..sources.empty_models import empty_model
from ..sources.source import Config
from .serving_setup import VALUE_BYTES
from .transformer import TransformerSize, cached_transformer_layers, measure_transformer
from .unet import UnetSize, cached_layers, measure_unet

# A transformer, or a text encoder of one, with more weights than this is never held in fp32.
_MOST_FP32_WEIGHTS = 100_000_000
# The values per token and channel that a text encoder's layer, or the safety checker's, holds at its peak.
ENCODER_VALUES = 12


@dataclass(frozen=True)
class ModelSizes:
    """The sizes from which a pipeline's memory is predicted."""

    architecture: Architecture
    # The number of weights in each component, and in each graph.
    components: dict[str, int]
    graphs: dict[str, int]
    denoiser: UnetSize | TransformerSize
    # The values that the text encoder holds for each chunk of a call, and the weights of its largest layer.
    text_values: int
    largest_text_layer: int

    @property
    def too_large_for_fp32(self) -> set[str]:
        """The components whose weights stay in 16 bits even if they are computed with in fp32."""
        large = (name for name, count in self.components.items() if count > _MOST_FP32_WEIGHTS)
        return {name for name in large if is_huge_component(self.architecture, name)}

    def stored_bytes(self, component: str, precision: str) -> int:
        """Returns the size of a component's PyTorch weights, for a graph of this precision."""
        value_bytes = 2 if component in self.too_large_for_fp32 else VALUE_BYTES[precision]
        return self.components[component] * value_bytes

    def held_bytes(self, component: str, precision: str, is_quantized: bool) -> int:
        """Returns what PyTorch holds of those, where 8-bit weights may take the place of most."""
        stored = self.stored_bytes(component, precision)
        if not (is_quantized and isinstance(self.denoiser, TransformerSize)):
            return stored
        return stored - self.denoiser.block_weights * (stored // self.components[component] - 1)


def measure_sizes(architecture: Architecture, configs: dict[str, Config]) -> ModelSizes:
    """Counts the weights of each component and graph. `configs` has each component's config."""
    models = {name: empty_model(architecture.component_class(name, config), config) for name, config in configs.items()}
    components = {name: _count_weights([model]) for name, model in models.items()}
    graphs = {graph: _count_weights(_layers_of(graph, models, architecture)) for graph in architecture.graphs}
    encoders = [models[name] for name in architecture.components_of("text_encoder")]
    lengths = [each.length for each in architecture.prompt_formats]
    denoiser: UnetSize | TransformerSize
    if isinstance(architecture, DiffusionTransformer):
        denoiser = measure_transformer(models["transformer"], architecture)
        # transformers returns every layer's output, and T5 holds its attention's scores.
        copies = [each.config.num_hidden_layers + 2 * ENCODER_VALUES for each in encoders]
    else:
        denoiser, copies = measure_unet(models["unet"], lengths[0]), [ENCODER_VALUES] * len(encoders)
    widths = [each.config.hidden_size for each in encoders]
    text_values = sum(map(math.prod, zip(copies, lengths, widths, strict=True)))
    largest_text_layer = max(weight.numel() for each in encoders for weight in each.parameters())
    return ModelSizes(architecture, components, graphs, denoiser, text_values, largest_text_layer)


def _layers_of(graph: str, models: dict[str, Any], architecture: Architecture) -> list[Any]:
    used = [models[name] for name in architecture.components_of(graph)]
    if graph == "vae_encoder":
        return [models["vae"].encoder]
    if graph == "vae_decoder":
        return [models["vae"].decoder]
    if graph not in architecture.cached_variant_of.values():
        return used
    if isinstance(architecture, DiffusionTransformer):
        return cached_transformer_layers(used[0], architecture)
    return cached_layers(*used)


def _count_weights(layers: list[Any]) -> int:
    """SD 3's table of positions is not a parameter, but is as large as several blocks."""
    tables = [buffer for layer in layers for name, buffer in layer.named_buffers() if name.endswith("pos_embed")]
    return sum(tensor.numel() for tensor in (*tables, *(weight for layer in layers for weight in layer.parameters())))
