"""The calls to the denoiser that a picture takes, with its shortcuts."""

from typing import NamedTuple

from ..request.params import GenerationParams
from ..spec.manifest import Manifest
from .schedulers import count_denoiser_calls


class DenoiserCall(NamedTuple):
    # A whole denoiser, or a cached one, which reuses the deep features of the last whole call.
    graph: str
    # One without guidance.
    batch_size: int


def list_denoiser_calls(params: GenerationParams, manifest: Manifest, count: int | None = None) -> list[DenoiserCall]:
    """`count` is the scheduler's own number of calls, where one has been made."""
    if count is None:
        count = count_denoiser_calls(params, manifest)
    guided = count
    if params.steps_guided != params.steps_run:
        guided = count_denoiser_calls(params, manifest, params.steps_guided)
    whole = manifest.architecture.denoiser_for(params)
    cached = manifest.architecture.cached_denoisers[whole]
    return [
        DenoiserCall(cached if call % params.cache_interval else whole, params.cfg_batch_size if call < guided else 1)
        for call in range(count)
    ]
