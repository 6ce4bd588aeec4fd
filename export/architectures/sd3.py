"""Stable Diffusion 3 Medium, and 3.5 Medium, Large and Large Turbo."""

from typing import Any, ClassVar

from ...pipeline.models.sd3 import T5_LENGTH, StableDiffusion3
from ...pipeline.spec.manifest import Defaults
from ..models.distillation import is_turbo
from ..sources.names import ModelName
from ..sources.source import Source
from ..sources.weight_files import Shapes
from .recipe import CLIP_L_PREFIXES, T5_PREFIXES, VAE_PREFIXES, OriginalNames, TransformerRecipe, Variant

_LARGE_BLOCKS = 38


def _original_names() -> OriginalNames:
    block = "transformer_blocks.{}"
    names: OriginalNames = {
        "pos_embed": ("pos_embed.pos_embed",),
        "x_embedder.proj": ("pos_embed.proj",),
        "t_embedder.mlp.0": ("time_text_embed.timestep_embedder.linear_1",),
        "t_embedder.mlp.2": ("time_text_embed.timestep_embedder.linear_2",),
        "y_embedder.mlp.0": ("time_text_embed.text_embedder.linear_1",),
        "y_embedder.mlp.2": ("time_text_embed.text_embedder.linear_2",),
        "final_layer.adaLN_modulation.1": ("norm_out.linear",),
        "final_layer.linear": ("proj_out",),
    }
    for original, suffix in (("x_block", ""), ("context_block", "_context")):
        names |= {
            f"joint_blocks.{{}}.{original}.adaLN_modulation.1": (f"{block}.norm1{suffix}.linear",),
            f"joint_blocks.{{}}.{original}.mlp.fc1": (f"{block}.ff{suffix}.net.0.proj",),
            f"joint_blocks.{{}}.{original}.mlp.fc2": (f"{block}.ff{suffix}.net.2",),
        }
    for original, attention, projection, norm, out in (
        ("x_block.attn", "attn", "to_{}", "norm", "to_out.0"),
        ("x_block.attn2", "attn2", "to_{}", "norm", "to_out.0"),
        ("context_block.attn", "attn", "add_{}_proj", "norm_added", "to_add_out"),
    ):
        names |= {
            f"joint_blocks.{{}}.{original}.qkv": tuple(f"{block}.{attention}.{projection.format(x)}" for x in "qkv"),
            f"joint_blocks.{{}}.{original}.ln_q": (f"{block}.{attention}.{norm}_q",),
            f"joint_blocks.{{}}.{original}.ln_k": (f"{block}.{attention}.{norm}_k",),
            f"joint_blocks.{{}}.{original}.proj": (f"{block}.{attention}.{out}",),
        }
    return names


class _Sd3Recipe(TransformerRecipe):
    architecture = StableDiffusion3
    pipelines = ("StableDiffusion3Pipeline", "StableDiffusion3Img2ImgPipeline", "StableDiffusion3InpaintPipeline")
    prompt_lengths: ClassVar = {"text_encoder": None, "text_encoder_2": None, "text_encoder_3": T5_LENGTH}
    optional_encoder = "text_encoder_3"
    original_names = _original_names()
    checkpoint_marks = ("joint_blocks.", "context_embedder.")
    checkpoint_prefixes: ClassVar = {
        "vae": VAE_PREFIXES,
        "text_encoder": CLIP_L_PREFIXES,
        "text_encoder_2": ("text_encoders.clip_g.transformer.",),
        "text_encoder_3": T5_PREFIXES,
    }

    def base_model(self, name: ModelName, shapes: Shapes) -> str:
        if any(f"joint_blocks.{_LARGE_BLOCKS - 1}." in key for key in shapes):
            return "stabilityai/stable-diffusion-3.5-large"
        if any(".attn2." in key for key in shapes):
            return "stabilityai/stable-diffusion-3.5-medium"
        return "stabilityai/stable-diffusion-3-medium-diffusers"

    def variant(self, source: Source, config: Any, is_distilled: bool | None) -> Variant:
        if not config.qk_norm:
            title, defaults = "SD 3", Defaults(steps=28, guidance_scale=7.0)
        elif config.dual_attention_layers:
            title, defaults = "SD 3.5 Medium", Defaults(steps=40, guidance_scale=4.5)
        else:
            title, defaults = "SD 3.5 Large", Defaults(steps=28, guidance_scale=3.5)
        if is_turbo(source, is_distilled):
            title, defaults = f"{title} Turbo", Defaults(steps=4, guidance_scale=1.0)
        if self.optional_encoder not in source.components:
            title += " without T5"
        return Variant(title, defaults)

    def dimensions(self, source: Source, config: Any, is_distilled: bool | None) -> dict[str, Any]:
        return {
            "width": config.num_attention_heads * config.attention_head_dim,
            "patch_size": config.patch_size,
            "text_width": config.joint_attention_dim,
            "pooled_width": config.pooled_projection_dim,
            "position_count": config.pos_embed_max_size,
        }


RECIPE = _Sd3Recipe()
