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
    """A model cut down to what a graph is: tensors in, one tensor out, in fp32 whatever it computes in."""

    def __init__(self, name: str, architecture: Any, model: Any, second: Any = None) -> None:
        super().__init__()
        self.name, self.architecture, self.model, self.second = name, architecture, model, second
        self.input_names = list(input_shapes(name, Shape(1, 1, 1, 1), architecture))
        self.eval()

    def compute(self, inputs: Tensors, outputs: Sequence[str] = OUTPUT) -> Tensors:
        """As an engine is called. `forward` takes the inputs in order, since that is what can be traced."""
        return {"output": self(*(inputs[name] for name in self.input_names))}


class VaeEncoder(GraphModule):
    def forward(self, pixels: Tensor) -> Tensor:
        encoded = self.model.encode(pixels.to(self.model.dtype))
        return (encoded.latents if self.architecture.has_tiny_vae else encoded.latent_dist.parameters).float()


class VaeDecoder(GraphModule):
    def forward(self, latents: Tensor) -> Tensor:
        return self.model.decode(latents.to(self.model.dtype), return_dict=False)[0].float()


class SafetyChecker(GraphModule):
    def forward(self, pixels: Tensor) -> Tensor:
        model = self.model
        picture = model.visual_projection(model.vision_model(pixels.to(model.dtype))[1]).float()
        concepts = torch.cat([model.special_care_embeds, model.concept_embeds]).float()
        thresholds = torch.cat([model.special_care_embeds_weights, model.concept_embeds_weights]).float()
        return functional.normalize(picture) @ functional.normalize(concepts).T - thresholds
