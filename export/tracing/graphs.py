"""Loads a source's graphs as PyTorch modules, and makes the inputs that export traces and checks them with."""

from typing import Any

import torch
from torch import Tensor

from ...pipeline.engines.torch_engine import DTYPES
from ...pipeline.models.architecture import Architecture
from ...pipeline.models.modules import GraphModule
from ...pipeline.spec import graph_inputs
from ...pipeline.spec.profiles import Shape
from ..sources.adapters.lora import fuse_loras
from ..sources.adapters.vocabulary import add_vectors, load_vocabulary
from ..sources.loading import load_base_component
from ..sources.source import TEXT_ENCODERS, Source
from ..sources.transformer_loading import load_huge_component

_STRESS_SHAPE = Shape(batch_size=2, latent_height=16, latent_width=16, text_chunks=1, reference_tokens=4)
# This differs from the shape above in every dimension, which shows the axes that vary.
_OTHER_SHAPE = Shape(batch_size=3, latent_height=8, latent_width=8, text_chunks=2)


def traced_graphs(architecture: Architecture) -> list[str]:
    """Returns the graphs that are traced: all but the cached denoisers, which are cut from the whole ones."""
    return [graph for graph in architecture.graphs if graph not in architecture.cached_variant_of.values()]


def load_component(component: str, source: Source, precision: str = "fp32") -> Any:
    """Loads a component in this precision, with its LoRAs and textual inversions fused in."""
    is_huge = source.recipe and component != "vae"
    if is_huge:
        model = load_huge_component(source, component, DTYPES[precision])
    else:
        model = load_base_component(component, source.components[component], half=precision == "fp16")
    fuse_loras(model, component, source)
    if component in TEXT_ENCODERS and not is_huge:
        add_vectors(model.get_input_embeddings(), load_vocabulary(source, component).new_vectors)
        model.config.vocab_size = len(model.get_input_embeddings().weight)
    return model


def load_graph(graph: str, source: Source, architecture: Architecture, precision: str = "fp32") -> GraphModule:
    components = {name: load_component(name, source, precision) for name in architecture.components_of(graph)}
    return architecture.make_module(graph, components)


def dynamic_axes(module: GraphModule) -> dict[str, list[int]]:
    """Returns, for each input, the axes whose length can vary."""
    one = graph_inputs.input_shapes(module.name, _STRESS_SHAPE, module.architecture)
    other = graph_inputs.input_shapes(module.name, _OTHER_SHAPE, module.architecture)
    return {
        name: [axis for axis, side in enumerate(one[name]) if side != other[name][axis]] for name in module.input_names
    }


def sample_inputs(module: GraphModule, shape: Shape) -> tuple[Tensor, ...]:
    """Returns random inputs for the module's `forward`."""
    arrays = graph_inputs.sample_inputs(module.name, shape, module.architecture)
    return tuple(torch.from_numpy(arrays[name]) for name in module.input_names)


def stress_inputs(module: GraphModule) -> list[tuple[Tensor, ...]]:
    """Returns inputs on which the model's activations grow about as large as they will in use."""
    inputs = sample_inputs(module, _STRESS_SHAPE)
    if module.name != "vae_encoder":
        return [inputs]
    white = torch.ones_like(inputs[0][:1])
    return [inputs, (white,), (-white,)]
