"""FLUX.1 schnell and dev."""

from typing import Any, ClassVar

from ...pipeline.models.flux1 import Flux1
from ...pipeline.models.transformer import DiffusionTransformer
from ...pipeline.spec.manifest import Defaults
from ..sources.names import ModelName
from ..sources.source import Source
from ..sources.weight_files import Shapes
from .recipe import CLIP_L_PREFIXES, T5_PREFIXES, VAE_PREFIXES, TransformerRecipe, Variant, two_stream_names

_SINGLE = "single_transformer_blocks.{}"


class _Flux1Recipe(TransformerRecipe):
    architecture = Flux1
    pipelines = ("FluxPipeline", "FluxImg2ImgPipeline", "FluxInpaintPipeline")
    prompt_lengths: ClassVar = {"text_encoder": None, "text_encoder_2": 512}
    original_names: ClassVar = {
        **two_stream_names("net.0.proj", "net.2"),
        "time_in.in_layer": ("time_text_embed.timestep_embedder.linear_1",),
        "time_in.out_layer": ("time_text_embed.timestep_embedder.linear_2",),
        "vector_in.in_layer": ("time_text_embed.text_embedder.linear_1",),
        "vector_in.out_layer": ("time_text_embed.text_embedder.linear_2",),
        "guidance_in.in_layer": ("time_text_embed.guidance_embedder.linear_1",),
        "guidance_in.out_layer": ("time_text_embed.guidance_embedder.linear_2",),
        "double_blocks.{}.img_mod.lin": ("transformer_blocks.{}.norm1.linear",),
        "double_blocks.{}.txt_mod.lin": ("transformer_blocks.{}.norm1_context.linear",),
        "single_blocks.{}.modulation.lin": (f"{_SINGLE}.norm.linear",),
        "single_blocks.{}.linear1": (*(f"{_SINGLE}.attn.to_{each}" for each in "qkv"), f"{_SINGLE}.proj_mlp"),
        "single_blocks.{}.linear2": (f"{_SINGLE}.proj_out",),
    }
    checkpoint_marks = ("double_blocks.", "vector_in.", "img_mod.lin.")
    checkpoint_prefixes: ClassVar = {
        "vae": VAE_PREFIXES,
        "text_encoder": CLIP_L_PREFIXES,
        "text_encoder_2": T5_PREFIXES,
    }

    def base_model(self, name: ModelName, shapes: Shapes) -> str:
        is_dev = any("guidance_in." in key for key in shapes)
        return "black-forest-labs/FLUX.1-dev" if is_dev else "black-forest-labs/FLUX.1-schnell"

    def variant(self, source: Source, config: Any, is_distilled: bool | None) -> Variant:
        if not config.guidance_embeds:
            return Variant("FLUX.1 schnell", Defaults(steps=4, guidance_scale=1.0))
        return Variant("FLUX.1 dev", Defaults(steps=8 if is_distilled else 28, guidance_scale=3.5))

    def dimensions(self, source: Source, config: Any, is_distilled: bool | None) -> dict[str, Any]:
        return {
            "width": config.num_attention_heads * config.attention_head_dim,
            # Its config says 1, since diffusers' pipeline packs the patches.
            "patch_size": 2,
            "text_width": config.joint_attention_dim,
            "pooled_width": config.pooled_projection_dim,
            "embeds_guidance": bool(config.guidance_embeds),
        }

    def input_channels(self, architecture: DiffusionTransformer) -> int:
        return architecture.latent_channels * architecture.patch_size**2


RECIPE = _Flux1Recipe()
