"""Reads the dimensions of a VAE from its config."""

from typing import Any

from ..sources.source import Config, decoder_widths, is_tiny


def describe_vae(config: Config) -> dict[str, Any]:
    """Returns the fields that every Architecture has about its VAE."""
    widths = decoder_widths(config)
    return {
        "latent_channels": config.get("latent_channels", 4),
        "vae_scale": 2 ** (len(widths) - 1),
        "vae_scaling_factor": config.get("scaling_factor", 1.0 if is_tiny(config) else 0.18215),
        "vae_channels": max(widths[:2]),
        "has_tiny_vae": is_tiny(config),
    }
