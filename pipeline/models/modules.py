"""The graphs that every architecture shares, in PyTorch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..engines import OUTPUT, Tensors
from ..spec.graph_inputs import input_shapes
from ..spec.profiles import Shape


class GraphModule(nn.Module):
    """Wraps a model as a graph: tensors in and one tensor out, in fp32 whatever it computes in."""

    def __init__(self, name: str, architecture: Any, model: Any, second: Any = None) -> None:
        super().__init__()
        self.name, self.architecture, self.model, self.second = name, architecture, model, second
        self.input_names = list(input_shapes(name, Shape(1, 1, 1, 1), architecture))
        self.eval()

    def compute(self, inputs: Tensors, outputs: Sequence[str] = OUTPUT) -> Tensors:
        """Runs it with named inputs, as an engine is called. `forward` takes them in order, for tracing."""
        return {"output": self(*(inputs[name] for name in self.input_names))}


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
