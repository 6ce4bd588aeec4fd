"""The true architectures of SD 1.5 and SDXL with random weights, which cost what the trained ones cost.

They are made on the device itself, in seconds. A seed gives the same weights in every row.
"""

from typing import Any

import diffusers
import torch
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection, CLIPTokenizer

from sdtriton.export.demo import MODEL_FOLDER

CLIP_L = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
CLIP_G = {
    "hidden_size": 1280,
    "intermediate_size": 5120,
    "num_attention_heads": 20,
    "num_hidden_layers": 32,
    "projection_dim": 1280,
    "hidden_act": "gelu",
}
VAE = {
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
    "block_out_channels": (128, 256, 512, 512),
    "layers_per_block": 2,
}
_SD15_UNET = {"sample_size": 64, "cross_attention_dim": 768}
_SDXL_UNET = {
    "sample_size": 128,
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
    "block_out_channels": (320, 640, 1280),
    "transformer_layers_per_block": (1, 2, 10),
    "attention_head_dim": (5, 10, 20),
    "cross_attention_dim": 2048,
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256,
    "projection_class_embeddings_input_dim": 2816,
}

# What a rehearsal changes in those.
TINY_CLIP = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
    "projection_dim": 16,
}
TINY_VAE = {"block_out_channels": (8,) * 4, "layers_per_block": 1, "norm_num_groups": 2}
_TINY_UNET = {
    "sample_size": 8,
    "down_block_types": ("DownBlock2D", "DownBlock2D"),
    "up_block_types": ("UpBlock2D", "UpBlock2D"),
    "block_out_channels": (16, 16),
    "layers_per_block": 1,
    "transformer_layers_per_block": 1,
    "attention_head_dim": 2,
    "norm_num_groups": 2,
    "cross_attention_dim": 16,
}
_TINY_SDXL_UNET = {
    **_TINY_UNET,
    "cross_attention_dim": 32,
    "addition_time_embed_dim": 8,
    "projection_class_embeddings_input_dim": 16 + 6 * 8,
}


def load_demo(device: torch.device) -> Any:
    """The one trained model that needs no network."""
    return diffusers.StableDiffusionPipeline.from_pretrained(MODEL_FOLDER).to(device)


def make_sd15(device: torch.device, tiny: bool = False) -> Any:
    torch.manual_seed(0)
    with device:
        parts = {
            "text_encoder": CLIPTextModel(_text_config(CLIP_L, tiny)).eval(),
            "unet": diffusers.UNet2DConditionModel(**_sized(_SD15_UNET, _TINY_UNET, tiny)).eval(),
            "vae": diffusers.AutoencoderKL(**_sized(VAE, TINY_VAE, tiny), sample_size=512).eval(),
        }
    return diffusers.StableDiffusionPipeline(
        **parts,
        tokenizer=clip_tokenizer(),
        scheduler=_scheduler(diffusers.PNDMScheduler),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def make_sdxl(device: torch.device, tiny: bool = False) -> Any:
    torch.manual_seed(0)
    vae = {**_sized(VAE, TINY_VAE, tiny), "sample_size": 1024, "scaling_factor": 0.13025}
    with device:
        parts = {
            "text_encoder": CLIPTextModel(_text_config(CLIP_L, tiny)).eval(),
            "text_encoder_2": CLIPTextModelWithProjection(_text_config(CLIP_G, tiny)).eval(),
            "unet": diffusers.UNet2DConditionModel(**_sized(_SDXL_UNET, _TINY_SDXL_UNET, tiny)).eval(),
            "vae": diffusers.AutoencoderKL(**vae).eval(),
        }
    return diffusers.StableDiffusionXLPipeline(
        **parts,
        tokenizer=clip_tokenizer(),
        tokenizer_2=clip_tokenizer(),
        scheduler=_scheduler(diffusers.EulerDiscreteScheduler),
        add_watermarker=False,
    )


def _sized(true_config: dict[str, Any], tiny_changes: dict[str, Any], tiny: bool) -> dict[str, Any]:
    if tiny:
        return true_config | tiny_changes
    return true_config


def _text_config(true_config: dict[str, Any], tiny: bool) -> Any:
    # The real configs have this wrong id too, and CLIP then takes the largest id for the end.
    return CLIPTextConfig(**_sized(true_config, TINY_CLIP, tiny), eos_token_id=2)


def clip_tokenizer() -> Any:
    """The demo's. Every prompt is padded to 77 tokens, so the vocabulary has no bearing on speed."""
    return CLIPTokenizer.from_pretrained(MODEL_FOLDER / "tokenizer")


def _scheduler(scheduler_class: Any) -> Any:
    """The demo's config is SD 1.5's, and SDXL's has the same values."""
    return scheduler_class.from_pretrained(MODEL_FOLDER / "scheduler")
