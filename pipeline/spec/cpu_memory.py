"""Estimates the memory that a pipeline takes when a CPU serves it. Export and the supervisor both use this."""

from dataclasses import replace

from ..loras.layout import LORA_TEXT_BATCH_SIZE
from ..models.architecture import Architecture
from .capacity import max_reference_tokens
from .manifest import Limits
from .profiles import Shape
from .tile_sizes import small_tiles, usual_tiles

# The share of a memory budget that is kept free, for what the estimates miss.
MARGIN = 0.05
# Triton, and a Python process for each stage.
SERVER_BYTES = 1_000_000_000
# At its peak the VAE holds about this many fp32 copies of its widest full-size layer.
_VAE_COPIES = 5
# Less is not worth changing an image for.
_SMALL_SAVING = 100_000_000


def cpu_serving_bytes(architecture: Architecture, limits: Limits, weight_bytes: int) -> int:
    positions = min(limits.max_call_area, limits.max_batch * limits.max_area) // architecture.vae_scale**2
    call = Shape(architecture.cfg_batch_size, 1, positions, 1, max_reference_tokens(architecture, limits))
    values = limits.max_vae_area * architecture.vae_channels * _VAE_COPIES
    values += int(architecture.denoiser_working_values(call))
    return SERVER_BYTES + weight_bytes + 4 * values + _lora_bytes(architecture, limits)


def _lora_bytes(architecture: Architecture, limits: Limits) -> int:
    """The LoRA cache, and the LoRA inputs of one full call to the denoiser and one to the text encoder."""
    if not (loras := architecture.loras):
        return 0
    batch_sizes = {
        architecture.denoisers[0]: architecture.cfg_batch_size * limits.max_batch,
        "text_encoder": LORA_TEXT_BATCH_SIZE,
    }
    inputs = sum(
        batch_size * loras.largest_call_rank * loras.widths[name]
        for graph, batch_size in batch_sizes.items()
        for name in architecture.lora_inputs(graph)
    )
    return loras.host_cache_bytes(limits.max_batch) + loras.value_bytes * inputs


def with_tile_that_fits(architecture: Architecture, limits: Limits, weight_bytes: int, room: int) -> Limits:
    """Returns the limits as they are if they fit in `room` bytes, or else with the largest VAE tile that does.

    If none does, it takes the smallest that is worth having.
    """
    largest_whole = limits.vae_tile or limits.max_side
    smaller = [tile for tile in (*usual_tiles(architecture), *small_tiles(architecture)) if tile < largest_whole]
    choices = [limits, *(replace(limits, vae_tile=tile) for tile in smaller)]
    needs = [cpu_serving_bytes(architecture, choice, weight_bytes) for choice in choices]
    enough = max(room, min(needs) + _SMALL_SAVING)
    return next(choice for choice, need in zip(choices, needs, strict=True) if need <= enough)
