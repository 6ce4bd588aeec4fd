"""Stable Diffusion 1.x and 2.x: a UNet that is conditioned on CLIP's text embeddings, as in diffusers' pipelines."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from ..spec.profiles import Shape
from ..text.prompt_format import PromptFormat
from .architecture import INPAINTING, INSTRUCT, PLAIN, VAE_GRAPHS, Architecture, Shapes, StoredArchitecture

if TYPE_CHECKING:
    from torch import Tensor

    from ..engines import Tensors
    from ..engines.device import Device
    from ..request.job import Job
    from ..request.params import GenerationParams
    from .modules import GraphModule

# Maps each full UNet to the graph of only its first and last layers, which `cache_interval` runs (DeepCache).
CACHED_UNETS = {"unet": "unet_cached", "unet_control": "unet_control_cached"}
UNETS = tuple(graph for pair in CACHED_UNETS.items() for graph in pair)
_CONTROLLED_UNETS = ("unet_control", "unet_control_cached")
# At its peak on a CPU, a UNet holds about this many copies of its deep features.
_UNET_COPIES = 40


class StoredStableDiffusion(StoredArchitecture):
    """The keys that it adds to `manifest.json`."""

    text_length: int
    text_widths: list[int]
    pad_tokens: list[int]
    start_token: int
    end_token: int
    feature_channels: int
    guidance_width: int
    clip_skip: int


@dataclass(frozen=True, kw_only=True)
class StableDiffusion(Architecture):
    """SD 1.x and 2.x, with their inpainting, InstructPix2Pix, LCM and ControlNet variants."""

    kind: ClassVar[str] = "sd"
    stored_schema: ClassVar[type] = StoredStableDiffusion
    cached_variant_of: ClassVar[dict[str, str]] = CACHED_UNETS
    text_encoders: ClassVar[tuple[str, ...]] = ("text_encoder",)

    # The tokens in one chunk of a prompt.
    text_length: int
    # These two have an entry for each text encoder.
    text_widths: list[int]
    pad_tokens: list[int]
    start_token: int
    end_token: int
    # The channels of the UNet's deep features, which `cache_interval` reuses.
    feature_channels: int
    # The width of LCM's embedding of the guidance scale, which it uses in place of classifier-free guidance.
    guidance_width: int = 0
    # The text encoder's layer that is read, counted from its end. A compiled graph has been cut there already.
    clip_skip: int = 1

    @property
    def text_width(self) -> int:
        return sum(self.text_widths)

    @property
    def prompt_formats(self) -> list[PromptFormat]:
        return [PromptFormat(self.text_length, [self.start_token], [self.end_token], pad) for pad in self.pad_tokens]

    @property
    def side_multiple(self) -> int:
        # diffusers' pipelines ask for this, even of a VAE that shrinks less.
        return max(8, self.vae_scale)

    @property
    def has_built_in_guidance(self) -> bool:
        return bool(self.guidance_width)

    @property
    def spreads_steps_over_strength(self) -> bool:
        return self.has_built_in_guidance

    @property
    def denoisers(self) -> tuple[str, ...]:
        return tuple(graph for graph in UNETS if self.has_controlnet or graph not in _CONTROLLED_UNETS)

    @property
    def unet_channels(self) -> int:
        latents = self.latent_channels
        return {PLAIN: latents, INPAINTING: 2 * latents + 1, INSTRUCT: 2 * latents}[self.denoiser_type]

    @property
    def condition_widths(self) -> tuple[int, int, int]:
        """The widths of the parts of the UNet's `conditions`: SDXL's pooled text and sizes, and LCM's guidance."""
        return 0, 0, self.guidance_width

    def denoiser_for(self, params: "GenerationParams") -> str:
        return "unet_control" if params.control_scale else "unet"

    def text_shape(self) -> tuple[int, ...]:
        return self.text_length, self.text_width

    def denoiser_input_shapes(self, graph: str, shape: Shape) -> Shapes:
        batch_size, height, width, chunks, _ = shape
        shapes: Shapes = {
            "sample": (batch_size, self.unet_channels, height, width),
            "timestep": (batch_size, 1),
            "text": (batch_size, chunks * self.text_length, self.text_width),
        }
        if conditions := sum(self.condition_widths):
            shapes["conditions"] = (batch_size, conditions)
        if graph in _CONTROLLED_UNETS:
            shapes["control"] = (batch_size, 3, height * self.vae_scale, width * self.vae_scale)
            shapes["control_scale"] = (batch_size, 1)
        if self.is_cached(graph):
            shapes["features"] = (batch_size, self.feature_channels, height, width)
        return shapes

    def denoiser_output_shapes(self, graph: str, shape: Shape) -> Shapes:
        batch_size, height, width, *_ = shape
        shapes: Shapes = {"output": (batch_size, self.latent_channels, height, width)}
        if not self.is_cached(graph):
            shapes["features"] = (batch_size, self.feature_channels, height, width)
        return shapes

    def denoiser_shape(self, inputs: "Tensors") -> Shape:
        batch_size, _, height, width = inputs["sample"].shape
        return Shape(batch_size, height, width, inputs["text"].shape[1] // self.text_length)

    def conditioning(self, job: "Job", encoded: "Tensor", device: "Device") -> "Tensors":
        from ..images.pixels import upload_padded
        from ..text.embeddings import join_chunks

        params = job.params
        text = join_chunks(job, encoded[:, : self.text_length], self.text_widths, device)
        inputs = {"text": self.to_cfg_batch(text, params)}
        if self.guidance_width:
            inputs["conditions"] = device.upload(_embed_guidance(params.guidance_scale, self.guidance_width))
        if params.control_scale and job.control_image is not None:
            inputs["control"] = upload_padded(job.control_image, params.padded_size, device).expand(
                params.cfg_batch_size, -1, -1, -1
            )
            inputs["control_scale"] = encoded.new_full((params.cfg_batch_size, 1), params.control_scale)
        return inputs

    def denoiser_working_values(self, shape: Shape) -> float:
        return _UNET_COPIES * shape.batch_size * self.feature_channels * shape.latent_height * shape.latent_width

    def components_of(self, graph: str) -> tuple[str, ...]:
        if graph == "text_encoder":
            return self.text_encoders
        if graph in _CONTROLLED_UNETS:
            return "unet", "controlnet"
        if graph in UNETS:
            return ("unet",)
        if graph in VAE_GRAPHS:
            return ("vae",)
        return (graph,)

    def lora_input_for(self, component: str, layer: str) -> str | None:
        if component in self.text_encoders:
            return "text_lora"
        if component != "unet":
            return None
        # A LoCon has the resnets and the other convolutions too.
        return "attention_lora" if ".attentions." in layer else "resnet_lora"

    def component_class(self, component: str, config: dict[str, Any]) -> Any:
        from .sd_modules import component_class

        return component_class(component, config)

    def make_module(self, graph: str, components: dict[str, Any]) -> "GraphModule":
        from .sd_modules import MODULES

        return MODULES[graph](graph, self, *(components[name] for name in self.components_of(graph)))


def _embed_guidance(scale: float, width: int) -> np.ndarray:
    """LCM's sinusoidal embedding of the guidance scale."""
    half = width // 2
    angles = 1000 * (scale - 1) * 10000 ** (-np.arange(half) / (half - 1))
    return np.concatenate([np.sin(angles), np.cos(angles), np.zeros(width % 2)], dtype=np.float32)[None]


ARCHITECTURE = StableDiffusion
