"""Lists the denoiser calls that one image takes, given its guidance cutoff and cache interval."""

from typing import NamedTuple

from ..request.params import GenerationParams
from ..spec.manifest import Manifest
from .schedulers import count_denoiser_calls


class DenoiserCall(NamedTuple):
    """One call: which graph it runs, and the batch size that this image adds to it."""

    # A full denoiser, or a cached one, which reuses the deep features of the last full call.
    graph: str
    # 1 for a call without guidance.
    batch_size: int


def list_denoiser_calls(params: GenerationParams, manifest: Manifest, count: int | None = None) -> list[DenoiserCall]:
    """`count` is the number of calls by the scheduler itself, if one has been made. Otherwise it is worked out."""
    if count is None:
        count = count_denoiser_calls(params, manifest)
    guided = count
    if params.steps_guided != params.steps_run:
        guided = count_denoiser_calls(params, manifest, params.steps_guided)
    full = manifest.architecture.denoiser_for(params)
    cached = manifest.architecture.cached_variant_of[full]
    calls = []
    for index in range(count):
        graph = cached if index % params.cache_interval else full
        batch_size = params.cfg_batch_size if index < guided else 1
        calls.append(DenoiserCall(graph, batch_size))
    return calls
