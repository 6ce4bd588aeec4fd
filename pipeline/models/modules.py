"""The graphs that every architecture shares, in PyTorch."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import diffusers
import torch
from torch import Tensor, nn
from torch.nn import functional

from ..engines import OUTPUT, Tensors
from ..loras.layout import LoraLayer
from ..loras.torch_layers import applying_loras
from ..spec.graph_inputs import input_shapes
from ..spec.profiles import Shape


class GraphModule(nn.Module):
    """Wraps a model as a graph: tensors in and tensors out, in fp32 whatever it computes in."""

    # Those that `forward` returns. If there are several, it returns a tuple.
    output_names: tuple[str, ...] = OUTPUT

    def __init__(self, name: str, architecture: Any, model: Any, second: Any = None, third: Any = None) -> None:
        super().__init__()
        self.name, self.architecture = name, architecture
        self.model, self.second, self.third = model, second, third
        # Those that `forward` takes. LoRAs reach their layers through hooks.
        all_names, loras = input_shapes(name, Shape(1, 1, 1, 1), architecture), architecture.lora_inputs(name)
        self.input_names = [each for each in all_names if each not in loras]
        self.eval()

    @property
    def models(self) -> list[Any]:
        """One for each of the graph's components."""
        return [model for model in (self.model, self.second, self.third) if model is not None]

    @cached_property
    def lora_layers(self) -> dict[str, tuple[nn.Module, LoraLayer]]:
        """Each layer that a request's LoRAs can change, with the place of its factors, by the layout's name for it."""
        if not self.architecture.loras:
            return {}
        layers, components = self.architecture.loras.layers, self.architecture.components_of(self.name)
        return {
            name: (module, layers[name])
            for component, model in zip(components, self.models, strict=True)
            for name, module in model.named_modules(prefix=component)
            if name in layers
        }

    def compute(self, inputs: Tensors, outputs: Sequence[str] = OUTPUT) -> Tensors:
        """Runs it with named inputs, as an engine is called. `forward` takes them in order, for tracing."""
        with applying_loras(self.lora_layers.values(), inputs):
            results = self(*(inputs[name] for name in self.input_names))
        if isinstance(results, Tensor):
            return {"output": results}
        return {name: result for name, result in zip(self.output_names, results, strict=True) if name in outputs}


class VaeEncoder(GraphModule):
    """From pixels to the mean and log variance of their latents. A tiny VAE gives the latents themselves."""

    def forward(self, pixels: Tensor) -> Tensor:
        encoded = self.model.encode(pixels.to(self.model.dtype))
        if self.architecture.has_tiny_vae:
            return encoded.latents.float()
        return encoded.latent_dist.parameters.float()


class VaeDecoder(GraphModule):
    """From latents to pixels between -1 and 1."""

    def forward(self, latents: Tensor) -> Tensor:
        return self.model.decode(latents.to(self.model.dtype), return_dict=False)[0].float()


class SafetyChecker(GraphModule):
    """From an image to its cosine similarity with each unsafe concept, less that concept's threshold."""

    def forward(self, pixels: Tensor) -> Tensor:
        model = self.model
        image = model.visual_projection(model.vision_model(pixels.to(model.dtype))[1]).float()
        concepts = torch.cat([model.special_care_embeds, model.concept_embeds]).float()
        thresholds = torch.cat([model.special_care_embeds_weights, model.concept_embeds_weights]).float()
        return functional.normalize(image) @ functional.normalize(concepts).T - thresholds


def vae_class(config: dict[str, Any]) -> Any:
    """Only these classes are ever loaded, whatever a config names."""
    if config.get("_class_name") in ("AutoencoderTiny", "AutoencoderKLFlux2"):
        return getattr(diffusers, config["_class_name"])
    return diffusers.AutoencoderKL
