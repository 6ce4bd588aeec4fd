"""From prompts to what the denoiser is told."""
