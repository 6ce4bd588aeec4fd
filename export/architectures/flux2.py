"""FLUX.2 klein 4B and 9B, distilled or base."""

from typing import Any, ClassVar

from ...pipeline.models.flux2 import TEXT_LAYERS, Flux2
from ...pipeline.spec.manifest import Defaults
from ..errors import unsupported_model_error
from ..sources.names import ModelName
from ..sources.source import Config, Source, decoder_widths
from ..sources.weight_files import Shapes
from .recipe import QWEN_PREFIXES, TransformerRecipe, Variant, two_stream_names

# By the transformer's width.
_SIZES = {3072: "4B", 4096: "9B"}


class _Flux2Recipe(TransformerRecipe):
    architecture = Flux2
    pipelines = ("Flux2KleinPipeline", "Flux2KleinInpaintPipeline")
    prompt_lengths: ClassVar = {"text_encoder": 512}
    chat_options: ClassVar = {"enable_thinking": False}
    vae_classes = ("AutoencoderKLFlux2",)
    original_names: ClassVar = {
        **two_stream_names("linear_in", "linear_out"),
        "time_in.in_layer": ("time_guidance_embed.timestep_embedder.linear_1",),
        "time_in.out_layer": ("time_guidance_embed.timestep_embedder.linear_2",),
        "double_stream_modulation_img.lin": ("double_stream_modulation_img.linear",),
        "double_stream_modulation_txt.lin": ("double_stream_modulation_txt.linear",),
        "single_stream_modulation.lin": ("single_stream_modulation.linear",),
        "single_blocks.{}.linear1": ("single_transformer_blocks.{}.attn.to_qkv_mlp_proj",),
        "single_blocks.{}.linear2": ("single_transformer_blocks.{}.attn.to_out",),
    }
    checkpoint_marks = ("double_blocks.", "img_in.", "single_stream_modulation.lin.")
    checkpoint_prefixes: ClassVar = {"text_encoder": QWEN_PREFIXES}

    def base_model(self, name: ModelName, shapes: Shapes) -> str:
        width = next(shape[0] for key, shape in shapes.items() if "img_in." in key)
        if width not in _SIZES:
            raise unsupported_model_error(name.text, "it is a FLUX.2 other than klein")
        base = "base-" if "base" in name.words else ""
        return f"black-forest-labs/FLUX.2-klein-{base}{_SIZES[width]}"

    def variant(self, source: Source, config: Any, is_distilled: bool | None) -> Variant:
        size = _SIZES.get(config.num_attention_heads * config.attention_head_dim, "")
        # With a strength of 1, the init image is only a reference: an edit.
        if _is_distilled(source, is_distilled):
            return Variant(f"FLUX.2 klein {size}".strip(), Defaults(steps=4, guidance_scale=1.0, strength=1.0))
        return Variant(f"FLUX.2 klein base {size}".strip(), Defaults(steps=50, guidance_scale=4.0, strength=1.0))

    def dimensions(self, source: Source, config: Any, is_distilled: bool | None) -> dict[str, Any]:
        vae, packing = source.components["vae"].config, Flux2.vae_patch_size
        if (layers := source.components["text_encoder"].config.get("num_hidden_layers", 32)) < TEXT_LAYERS[-1]:
            raise unsupported_model_error(source.label, f"its text encoder has only {layers} layers")
        return {
            "latent_channels": vae.get("latent_channels", 32) * packing**2,
            "vae_scale": 2 ** (len(decoder_widths(vae)) - 1) * packing,
            "vae_scaling_factor": 1.0,
            "vae_shift": 0.0,
            "width": config.num_attention_heads * config.attention_head_dim,
            "patch_size": 1,
            "text_width": config.joint_attention_dim,
            "is_distilled": _is_distilled(source, is_distilled),
        }

    def trimmed(self, component: str, config: Config) -> Config:
        # One more than is read, since transformers applies a norm to the last layer's output.
        layers = TEXT_LAYERS[-1] + 1
        if component != "text_encoder" or config.get("num_hidden_layers", 0) <= layers:
            return config
        return config | {"num_hidden_layers": layers, "layer_types": (config.get("layer_types") or [])[:layers] or None}


def _is_distilled(source: Source, by_flag: bool | None) -> bool:
    return bool(source.index.get("is_distilled")) if by_flag is None else by_flag


RECIPE = _Flux2Recipe()
