"""What all diffusion transformers share. Each has a file of its own with a subclass of DiffusionTransformer.

A subclass runs diffusers' blocks itself, in three parts: the first block, the deep blocks and the output layer. That
lets `cache_interval` skip the middle part, and leaves out the parts of diffusers' `forward` that can't be traced.
"""

import importlib
import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from ..spec.profiles import Shape
from ..text.prompt_format import PromptFormat, StoredPromptFormat
from .architecture import VAE_GRAPHS, Architecture, Shapes, StoredArchitecture

if TYPE_CHECKING:
    from torch import Tensor

    from ..engines import Tensors
    from ..request.job import Job
    from ..request.params import GenerationParams
    from .modules import GraphModule

TRANSFORMERS = ("transformer", "transformer_cached")
# The cosines and sines of each token's rotary position embedding.
Rotary = tuple["Tensor", "Tensor"]
# At its peak a block holds about this many copies of its tokens: from 17 in SD 3.5 to 25 in FLUX.2.
_COPIES = 20


class Hidden(NamedTuple):
    """What a transformer's first block hands on to the rest."""

    # [batch, tokens, width]. The image's own patches come first.
    image: "Tensor"
    # The embedding of the timestep, and of whatever else modulates every block.
    time: "Tensor"
    # Anything more that the deep blocks need, such as the text's tokens.
    rest: tuple[Any, ...]


class StoredDiffusionTransformer(StoredArchitecture):
    """The keys that it adds to `manifest.json`."""

    vae_shift: float
    width: int
    patch_size: int
    text_width: int
    prompts: list[StoredPromptFormat]


@dataclass(frozen=True, kw_only=True)
class DiffusionTransformer(Architecture):
    """A transformer over the latents' patches and the prompt's tokens, trained by flow matching."""

    stored_schema: ClassVar[type] = StoredDiffusionTransformer
    cached_variant_of: ClassVar[dict[str, str]] = {"transformer": "transformer_cached"}
    # It runs once an image, and only PyTorch can keep its billions of weights off the GPU in between.
    torch_only_graphs: ClassVar[tuple[str, ...]] = ("text_encoder",)
    bf16_graphs: ClassVar[tuple[str, ...]] = ("text_encoder", *TRANSFORMERS)
    is_flow_matching: ClassVar[bool] = True
    gains_from_cuda_graphs: ClassVar[bool] = False
    takes_emphasis: ClassVar[bool] = False
    rejects_unusable_inputs: ClassVar[bool] = True
    text_batch_size: ClassVar[int] = 4

    # The class of the transformer and of each text encoder, in order, such as `transformers.T5EncoderModel`.
    component_classes: ClassVar[dict[str, str]]
    # The layers that only the deep blocks use, by the start of their names, less those of `first_block_name`.
    deep_layers: ClassVar[tuple[str, ...]]
    first_block_name: ClassVar[str] = "transformer_blocks.0"

    vae_shift: float
    # Of the transformer's tokens.
    width: int
    # Each token stands for this many latent positions along each side.
    patch_size: int
    # Of the prompt's tokens, as the transformer takes them.
    text_width: int
    prompts: list[PromptFormat]

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Architecture:
        return super().from_stored({**stored, "prompts": [PromptFormat(**each) for each in stored["prompts"]]})

    @property
    def prompt_formats(self) -> list[PromptFormat]:
        return self.prompts

    @property
    def text_encoders(self) -> tuple[str, ...]:
        names = [name for name in self.component_classes if name.startswith("text_encoder")]
        return tuple(names[: len(self.prompts)])

    @property
    def most_text_chunks(self) -> int:
        return 1

    @property
    def most_denoiser_chunks(self) -> int:
        """The highest `text_chunks` of a call to the transformer."""
        return self.most_text_chunks

    @property
    def side_multiple(self) -> int:
        return self.vae_scale * self.patch_size

    @property
    def denoisers(self) -> tuple[str, ...]:
        return TRANSFORMERS

    def denoiser_for(self, params: "GenerationParams") -> str:
        return "transformer"

    def chunks_to_batch_by(self, job: "Job") -> int:
        """Any prompts share a call. A shorter `text` is padded with zeros, which must not change its image."""
        return 1

    def to_latents(self, encoded: "Tensor") -> "Tensor":
        return (encoded - self.vae_shift) * self.vae_scaling_factor

    def from_latents(self, latents: "Tensor") -> "Tensor":
        return latents / self.vae_scaling_factor + self.vae_shift

    def schedule_options(self, params: "GenerationParams", scheduler_config: dict[str, Any]) -> dict[str, Any]:
        """Evenly spaced noise levels. Some schedulers shift them by `mu`, since a larger image needs more noise."""
        sizes = scheduler_config.get("base_image_seq_len", 256), scheduler_config.get("max_image_seq_len", 4096)
        shifts = scheduler_config.get("base_shift", 0.5), scheduler_config.get("max_shift", 1.15)
        share = (params.area // self.side_multiple**2 - sizes[0]) / (sizes[1] - sizes[0])
        sigmas = np.linspace(1, 1 / params.steps, params.steps)
        return {"sigmas": sigmas, "mu": shifts[0] + share * (shifts[1] - shifts[0])}

    def denoiser_input_shapes(self, graph: str, shape: Shape) -> Shapes:
        shapes: Shapes = {
            "sample": self._sample_shape(shape),
            "timestep": (shape.batch_size, 1),
            **{name: (shape.batch_size, *dims) for name, dims in self.conditioning_shapes(shape).items()},
        }
        if self.is_cached(graph):
            shapes["features"] = self._features_shape(shape)
        return shapes

    def denoiser_output_shapes(self, graph: str, shape: Shape) -> Shapes:
        if self.is_cached(graph):
            return {"output": self._sample_shape(shape)}
        return {"output": self._sample_shape(shape), "features": self._features_shape(shape)}

    def denoiser_shape(self, inputs: "Tensors") -> Shape:
        batch_size, _, height, width = inputs["sample"].shape
        return Shape(batch_size, height, width, 1)

    def token_count(self, shape: Shape) -> int:
        """Returns how many tokens each entry of a call has: the image's, the text's and the reference photos'."""
        patches = math.ceil(shape.latent_height * shape.latent_width / self.patch_size**2)
        return patches + self.conditioning_shapes(shape)["text"][0] + shape.reference_tokens

    def denoiser_working_values(self, shape: Shape) -> float:
        return _COPIES * shape.batch_size * self.token_count(shape) * self.width

    def components_of(self, graph: str) -> tuple[str, ...]:
        if graph == "text_encoder":
            return self.text_encoders
        if graph in VAE_GRAPHS:
            return ("vae",)
        return ("transformer",)

    def lora_input_for(self, component: str, layer: str) -> str | None:
        if component == "transformer":
            return "attention_lora" if ".att" in layer else "other_lora"
        # Few LoRAs change T5 or Qwen, whose factors would take as much memory as the transformer's.
        if "CLIP" in self.component_classes.get(component, ""):
            return "text_lora"
        return None

    @classmethod
    def component_class(cls, component: str, config: dict[str, Any]) -> Any:
        from .modules import vae_class

        if component == "vae":
            return vae_class(config)
        library, name = cls.component_classes[component].split(".")
        return getattr(importlib.import_module(library), name)

    def make_module(self, graph: str, components: dict[str, Any]) -> "GraphModule":
        from .transformer_modules import MODULES

        return MODULES[graph](graph, self, *(components[name] for name in self.components_of(graph)))

    def encode_pixels(self, vae: Any, pixels: "Tensor") -> "Tensor":
        """Runs the VAE's encoder, for its graph."""
        if self.has_tiny_vae:
            return vae.encode(pixels).latents
        return vae.encode(pixels).latent_dist.parameters

    def decode_latents(self, vae: Any, latents: "Tensor") -> "Tensor":
        return vae.decode(latents).sample

    def adapt_transformer(self, model: Any) -> None:
        """Replaces any of the transformer's layers that the three parts below can't use as they are."""

    @abstractmethod
    def encode_text(self, encoders: Sequence[Any], token_ids: Sequence["Tensor"]) -> "Tensor":
        """Runs the text encoders, each on its own ids, and returns a batch of `text_shape`."""

    @abstractmethod
    def conditioning_shapes(self, shape: Shape) -> Shapes:
        """Returns the shapes, less the batch, of the inputs that are the same at each step. One is `text`."""

    @abstractmethod
    def first_block(self, model: Any, inputs: "Tensors", dtype: Any) -> Hidden:
        """Embeds the graph's inputs, which are fp32, and runs the first block. The model computes in `dtype`."""

    @abstractmethod
    def deep_blocks(self, model: Any, hidden: Hidden, inputs: "Tensors") -> "Tensor":
        """Runs all the other blocks, and returns tokens of which the image's own patches come first."""

    @abstractmethod
    def output_layer(self, model: Any, patches: "Tensor", time: "Tensor", like: "Tensor") -> "Tensor":
        """Turns the image's tokens into the predicted flow, in the shape of the latents `like`."""

    def _sample_shape(self, shape: Shape) -> tuple[int, ...]:
        """The sides are rounded up to whole patches."""
        height, width = (side + -side % self.patch_size for side in (shape.latent_height, shape.latent_width))
        return shape.batch_size, self.latent_channels, height, width

    def _features_shape(self, shape: Shape) -> tuple[int, ...]:
        _, _, height, width = self._sample_shape(shape)
        return shape.batch_size, height * width // self.patch_size**2, self.width


def is_huge_component(architecture: Architecture, component: str) -> bool:
    """Whether it is a transformer or one of its text encoders. These can have too many weights to be held in fp32."""
    return isinstance(architecture, DiffusionTransformer) and component != "vae"
