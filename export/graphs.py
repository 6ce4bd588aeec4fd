"""The four graphs of a pipeline: what each computes, and sample inputs for it."""

from typing import Any, ClassVar

import torch
from diffusers import AutoencoderKL, UNet2DConditionModel
from torch import Tensor, nn
from transformers import CLIPTextModel

from ..runtime.manifest import Architecture
from ..runtime.profiles import Shape
from .errors import ExportError
from .source import Source

_STRAINING_SHAPE = Shape(rows=2, latent_height=16, latent_width=16, text_chunks=1)


class Graph(nn.Module):
    """A model cut down to what Triton calls: tensors in, one tensor out, in fp32 whatever it computes in."""

    component: ClassVar[str]
    model_class: ClassVar[Any]
    # Each input, and which of its axes vary.
    dynamic_axes: ClassVar[dict[str, tuple[int, ...]]]

    def __init__(self, source: Source, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        model, report = self.model_class.from_pretrained(
            source.folder / self.component, use_safetensors=True, output_loading_info=True
        )
        if missing := sorted(report["missing_keys"]):
            raise ExportError(f"The {self.component} of {source.label} lacks weights, such as {missing[0]}")
        self.model = model.float()
        self.eval().requires_grad_(False)

    def sample_inputs(self, shape: Shape) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def straining_inputs(self) -> list[tuple[Tensor, ...]]:
        """Inputs on which the model's numbers grow about as large as they will in use."""
        return [self.sample_inputs(_STRAINING_SHAPE)]

    def _sample_latents(self, shape: Shape) -> Tensor:
        return torch.randn(shape.rows, self.architecture.latent_channels, shape.latent_height, shape.latent_width)


class TextEncoder(Graph):
    component = "text_encoder"
    model_class = CLIPTextModel
    dynamic_axes: ClassVar = {"token_ids": (0,)}

    def forward(self, token_ids: Tensor) -> Tensor:
        return self.model(token_ids)[0].float()

    def sample_inputs(self, shape: Shape) -> tuple[Tensor, ...]:
        return (torch.randint(self.model.config.vocab_size, (shape.rows, self.architecture.text_length)),)


class Unet(Graph):
    component = "unet"
    model_class = UNet2DConditionModel
    dynamic_axes: ClassVar = {"sample": (0, 2, 3), "timestep": (0,), "text": (0, 1)}

    def forward(self, sample: Tensor, timestep: Tensor, text: Tensor) -> Tensor:
        dtype = self.model.dtype
        # The timestep stays fp32 until it is embedded: near 1000, fp16 has only halves.
        return self.model(sample.to(dtype), timestep[:, 0], text.to(dtype), return_dict=False)[0].float()

    def sample_inputs(self, shape: Shape) -> tuple[Tensor, ...]:
        text = torch.randn(shape.rows, shape.text_chunks * self.architecture.text_length, self.architecture.text_width)
        return self._sample_latents(shape), torch.rand(shape.rows, 1) * 999, text


class VaeEncoder(Graph):
    component = "vae"
    model_class = AutoencoderKL
    dynamic_axes: ClassVar = {"pixels": (0, 2, 3)}

    def forward(self, pixels: Tensor) -> Tensor:
        return self.model.encode(pixels.to(self.model.dtype)).latent_dist.parameters.float()

    def sample_inputs(self, shape: Shape) -> tuple[Tensor, ...]:
        scale = self.architecture.vae_scale
        return (torch.rand(shape.rows, 3, shape.latent_height * scale, shape.latent_width * scale) * 2 - 1,)

    def straining_inputs(self) -> list[tuple[Tensor, ...]]:
        """Noise, then plain white and plain black."""
        (noise,) = self.sample_inputs(_STRAINING_SHAPE)
        return [(noise,), (torch.ones_like(noise[:1]),), (-torch.ones_like(noise[:1]),)]


class VaeDecoder(Graph):
    component = "vae"
    model_class = AutoencoderKL
    dynamic_axes: ClassVar = {"latents": (0, 2, 3)}

    def forward(self, latents: Tensor) -> Tensor:
        return self.model.decode(latents.to(self.model.dtype), return_dict=False)[0].float()

    def sample_inputs(self, shape: Shape) -> tuple[Tensor, ...]:
        return (self._sample_latents(shape) / self.architecture.vae_scaling_factor,)


GRAPH_CLASSES: dict[str, type[Graph]] = {
    "text_encoder": TextEncoder,
    "unet": Unet,
    "vae_encoder": VaeEncoder,
    "vae_decoder": VaeDecoder,
}
