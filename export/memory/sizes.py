"""Measures a pipeline's models from their configs alone, without loading any weights."""

from dataclasses import dataclass
from typing import Any

from ...pipeline.models.architecture import Architecture
from ..sources.empty_models import empty_model
from ..sources.source import Config
from .unet import UnetSize, cached_layers, measure_unet


@dataclass(frozen=True)
class ModelSizes:
    """The sizes from which a pipeline's memory is predicted."""

    architecture: Architecture
    # The number of weights in each component, and in each graph.
    components: dict[str, int]
    graphs: dict[str, int]
    denoiser: UnetSize


def measure_sizes(architecture: Architecture, configs: dict[str, Config]) -> ModelSizes:
    """Counts the weights of each component and graph. `configs` has each component's config."""
    models = {name: empty_model(architecture.component_class(name, config), config) for name, config in configs.items()}
    components = {name: _count_weights([model]) for name, model in models.items()}
    graphs = {}
    for graph in architecture.graphs:
        used = [models[name] for name in architecture.components_of(graph)]
        if graph in architecture.cached_variant_of.values():
            used = cached_layers(*used)
        elif graph == "vae_encoder":
            used = [models["vae"].encoder]
        elif graph == "vae_decoder":
            used = [models["vae"].decoder]
        graphs[graph] = _count_weights(used)
    return ModelSizes(architecture, components, graphs, measure_unet(models["unet"]))


def _count_weights(layers: list[Any]) -> int:
    return sum(weight.numel() for layer in layers for weight in layer.parameters())
