"""Reads from a source what its manifest says about it."""

from typing import Any

import diffusers
from transformers import CLIPTextConfig, CLIPTokenizer

from ..runtime.manifest import Architecture, Limits
from ..runtime.schedulers import PIPELINE_CORRECTIONS
from .errors import ExportError
from .settings import Settings
from .source import Source, decoder_widths, is_tiny


def load_tokenizer(source: Source) -> CLIPTokenizer:
    folder = source.folder / "tokenizer"
    # Without these, transformers makes a tokenizer that knows no words.
    if not ((folder / "tokenizer.json").is_file() or (folder / "vocab.json").is_file()):
        raise ExportError(f"{source.label} is not a whole diffusers pipeline: tokenizer/ has no vocabulary")
    return CLIPTokenizer.from_pretrained(folder)


def describe_architecture(source: Source, tokenizer: CLIPTokenizer) -> Architecture:
    text = CLIPTextConfig.from_dict(source.read_json("text_encoder/config.json"))
    vae = source.read_json("vae/config.json")
    unet, vae_widths = source.read_json("unet/config.json"), decoder_widths(vae)
    vae_scale = 2 ** (len(vae_widths) - 1)
    sample_size = unet.get("sample_size") or 64
    latent_height, latent_width = (sample_size, sample_size) if isinstance(sample_size, int) else sample_size
    if _is_misstated(source, latent_height):
        latent_height = latent_width = 64
    return Architecture(
        native_width=latent_width * vae_scale,
        native_height=latent_height * vae_scale,
        latent_channels=vae.get("latent_channels", 4),
        vae_scale=vae_scale,
        vae_scaling_factor=vae.get("scaling_factor", 1.0 if is_tiny(vae) else 0.18215),
        vae_channels=max(vae_widths[:2]),
        has_tiny_vae=is_tiny(vae),
        feature_channels=unet.get("block_out_channels", [320])[0],
        text_length=min(tokenizer.model_max_length, text.max_position_embeddings),
        text_width=text.hidden_size,
        start_token=tokenizer.bos_token_id,
        end_token=tokenizer.eos_token_id,
        pad_token=tokenizer.pad_token_id,
    )


def describe_scheduler(source: Source) -> tuple[str, dict[str, Any]]:
    """Its class, and the keys that its config sets."""
    class_name = source.class_of("scheduler") or ""
    if not class_name.endswith("Scheduler") or not hasattr(diffusers, class_name):
        raise ExportError(f"{source.label} names a scheduler that diffusers doesn't have: {class_name!r}")
    config = source.read_json("scheduler/scheduler_config.json")
    return class_name, {key: PIPELINE_CORRECTIONS.get(key, value) for key, value in config.items()}


def choose_limits(architecture: Architecture, settings: Settings) -> Limits:
    width, height = architecture.native_width, architecture.native_height
    factor = 2 if max(width, height) <= 512 else 1.5
    max_width, max_height = settings.max_size or (int(width * factor), int(height * factor))
    return Limits(max_width, max_height, settings.max_batch, settings.vae_tile)


def _is_misstated(source: Source, sample_size: int) -> bool:
    """Models saved before diffusers 0.9 often say 32 for 64, and diffusers' pipelines correct it."""
    saved_by = source.read_json("unet/config.json").get("_diffusers_version", "0.9")
    return sample_size < 64 and [int(part) for part in saved_by.split(".")[:2]] < [0, 9]
