"""Joins the text encoder's output for each chunk into an embedding for each prompt, and applies emphasis."""

import torch
from torch import Tensor

from ..engines.device import Device
from ..request.job import Job

# Outside this, a chunk's mean is too near nothing to say how the weights have changed its size.
_SANE_RESCALING = (0.25, 4)


def join_chunks(job: Job, chunks: Tensor, encoder_widths: list[int], device: Device) -> Tensor:
    """From [prompts x chunks, tokens, width] to [prompts, chunks x tokens, width], with the job's weights applied."""
    if job.token_weights is not None:
        weights = device.upload(job.token_weights).view(len(chunks), len(encoder_widths), -1)
        parts = chunks.split(encoder_widths, dim=2)
        chunks = torch.cat([_emphasise(part, weights[:, encoder]) for encoder, part in enumerate(parts)], dim=2)
    return chunks.reshape(-1, job.text_chunks * chunks.shape[1], chunks.shape[2])


def _emphasise(chunks: Tensor, weights: Tensor) -> Tensor:
    """Scales each token's vector by its weight, and then the chunk so that its mean is as before, as A1111 does."""
    weighted = chunks * weights[..., None]
    rescaling = chunks.mean((1, 2), keepdim=True) / weighted.mean((1, 2), keepdim=True)
    is_sane = (rescaling > _SANE_RESCALING[0]) & (rescaling < _SANE_RESCALING[1])
    return weighted * rescaling.masked_fill(~is_sane, 1)
