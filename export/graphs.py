"""The four models of a pipeline: what each computes, and sample inputs for it."""

from typing import Any, ClassVar

import torch
from diffusers import AutoencoderKL, AutoencoderTiny, UNet2DConditionModel
from torch import Tensor, nn
from transformers import CLIPTextModel

from ..runtime.batches import Tensors
from ..runtime.graph_inputs import sample_inputs
from ..runtime.manifest import Architecture
from ..runtime.profiles import Shape
from .errors import ExportError
from .source import Source

_STRAINING_SHAPE = Shape(rows=2, latent_height=16, latent_width=16, text_chunks=1)


class Graph(nn.Module):
    """A model cut down to what Triton calls: tensors in, one tensor out, in fp32 whatever it computes in."""

    name: ClassVar[str]
    component: ClassVar[str]
    model_class: ClassVar[Any]
    # Each input, and which of its axes vary.
    dynamic_axes: ClassVar[dict[str, tuple[int, ...]]]

    def __init__(self, source: Source, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        is_tiny_vae = self.component == "vae" and architecture.has_tiny_vae
        model, report = (AutoencoderTiny if is_tiny_vae else self.model_class).from_pretrained(
            source.path(self.component), use_safetensors=True, output_loading_info=True
        )
        if missing := sorted(report["missing_keys"]):
            raise ExportError(f"The {self.component} of {source.label} lacks weights, such as {missing[0]}")
        self.model = model.float()
        self.eval().requires_grad_(False)

    def sample_inputs(self, shape: Shape) -> tuple[Tensor, ...]:
        return tuple(map(torch.from_numpy, sample_inputs(self.name, shape, self.architecture).values()))

    def compute(self, *inputs: Tensor) -> Tensors:
        """What its graph must give."""
        return {"output": self(*inputs).numpy()}

    def straining_inputs(self) -> list[tuple[Tensor, ...]]:
        """Inputs on which the model's numbers grow about as large as they will in use."""
        return [self.sample_inputs(_STRAINING_SHAPE)]


class TextEncoder(Graph):
    name = component = "text_encoder"
    model_class = CLIPTextModel
    dynamic_axes: ClassVar = {"token_ids": (0,)}

    def forward(self, token_ids: Tensor) -> Tensor:
        return self.model(token_ids)[0].float()


class Unet(Graph):
    name = component = "unet"
    model_class = UNet2DConditionModel
    dynamic_axes: ClassVar = {"sample": (0, 2, 3), "timestep": (0,), "text": (0, 1)}

    def forward(self, sample: Tensor, timestep: Tensor, text: Tensor) -> Tensor:
        dtype = self.model.dtype
        # The timestep stays fp32 until it is embedded: near 1000, fp16 has only halves.
        return self.model(sample.to(dtype), timestep[:, 0], text.to(dtype), return_dict=False)[0].float()

    def compute(self, *inputs: Tensor) -> Tensors:
        joined = []
        with self.model.up_blocks[-1].resnets[-1].register_forward_pre_hook(lambda _, args: joined.append(args[0])):
            outputs = super().compute(*inputs)
        return {**outputs, "features": joined[0][:, : self.architecture.feature_channels].contiguous().numpy()}


class VaeEncoder(Graph):
    name = "vae_encoder"
    component = "vae"
    model_class = AutoencoderKL
    dynamic_axes: ClassVar = {"pixels": (0, 2, 3)}

    def forward(self, pixels: Tensor) -> Tensor:
        encoded = self.model.encode(pixels.to(self.model.dtype))
        return (encoded.latents if self.architecture.has_tiny_vae else encoded.latent_dist.parameters).float()

    def straining_inputs(self) -> list[tuple[Tensor, ...]]:
        """Noise, then plain white and plain black."""
        (noise,) = self.sample_inputs(_STRAINING_SHAPE)
        return [(noise,), (torch.ones_like(noise[:1]),), (-torch.ones_like(noise[:1]),)]


class VaeDecoder(Graph):
    name = "vae_decoder"
    component = "vae"
    model_class = AutoencoderKL
    dynamic_axes: ClassVar = {"latents": (0, 2, 3)}

    def forward(self, latents: Tensor) -> Tensor:
        return self.model.decode(latents.to(self.model.dtype), return_dict=False)[0].float()


GRAPH_CLASSES = {each.name: each for each in (TextEncoder, Unet, VaeEncoder, VaeDecoder)}
