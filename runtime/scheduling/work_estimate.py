"""Predicts the work of generating one image, from its parameters and the graphs' cost models."""

import math
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from ...pipeline.images.tiles import vae_call_areas
from ...pipeline.request.hires import passes_of
from ...pipeline.request.params import GenerationParams
from ...pipeline.sampling.denoiser_calls import DenoiserCall, list_denoiser_calls
from ...pipeline.sampling.schedulers import count_denoiser_calls
from ...pipeline.sampling.tasks import task_of
from ...pipeline.spec.manifest import Manifest
from .cost_model import CostModel

# Returns a graph's cost model.
CostOf = Callable[[str], CostModel]

_CHARACTERS_PER_CHUNK = 300
# These are rough, and small beside a graph's cost. They keep a flood of huge photos from counting as no work.
_SECONDS_TO_READ_A_PIXEL = 1e-8
_SECONDS_TO_WRITE_A_PIXEL = 5e-8


class WorkEstimate(NamedTuple):
    """An image's seconds in each phase, with the device to itself. The middle three are the worker's."""

    prepare: float
    encode: float
    denoise: float
    decode: float
    finish: float

    @property
    def total(self) -> float:
        return sum(self)


def estimate_work(params: GenerationParams, input_pixels: int, manifest: Manifest, cost_of: CostOf) -> WorkEstimate:
    """`input_pixels` is the number of pixels in all of the row's input images, as they were sent."""
    architecture = manifest.architecture
    prepare = input_pixels * _SECONDS_TO_READ_A_PIXEL
    finish = (params.restored_area or params.area) * _SECONDS_TO_WRITE_A_PIXEL
    # The photo is read again.
    finish += params.restored_area * _SECONDS_TO_READ_A_PIXEL
    if architecture.safety_checker:
        finish += cost_of("safety_checker").seconds(1, 0)
    if params.returns_init_image:
        return WorkEstimate(prepare, 0, 0, 0, finish)

    passes = passes_of(params, manifest)
    encode = cost_of("text_encoder").seconds(_guess_text_chunks(params, architecture.most_text_chunks), 0)
    # The init image is the first reference photo too, and is usually encoded once.
    if images := max(len(task_of(params, architecture).images_to_encode), params.reference_area / params.area):
        encode += images * _vae_seconds(cost_of("vae_encoder"), passes[0], manifest)
    denoise = sum(denoiser_seconds(list_denoiser_calls(each, manifest), each.denoiser_area, cost_of) for each in passes)
    if params.hires_upscaler == "lanczos":
        denoise += _vae_seconds(cost_of("vae_decoder"), passes[0], manifest)
        denoise += _vae_seconds(cost_of("vae_encoder"), params, manifest)
    if architecture.safety_checker:
        denoise += min(params.previews, count_steps(params, manifest)) * cost_of("safety_checker").seconds(1, 0)
    decode = _vae_seconds(cost_of("vae_decoder"), params, manifest)
    return WorkEstimate(prepare, encode, denoise, decode, finish)


def count_steps(params: GenerationParams, manifest: Manifest) -> int:
    """The denoiser calls in all of an image's passes, which its progress counts."""
    return sum(count_denoiser_calls(each, manifest) for each in passes_of(params, manifest))


def denoiser_seconds(calls: list[DenoiserCall], area: int, cost_of: CostOf) -> float:
    """The total time of these calls, for an image of `area` pixels."""
    return sum(count * cost_of(call.graph).seconds(call.batch_size, area) for call, count in Counter(calls).items())


def _guess_text_chunks(params: GenerationParams, most: int | None) -> int:
    """From the prompts' lengths, since a request is admitted before it is tokenised."""
    characters = max(len(params.prompt), len(params.negative_prompt), 1)
    prompts = 2 if params.guided else 1
    chunks = math.ceil(characters / _CHARACTERS_PER_CHUNK)
    return prompts * min(chunks, most or chunks)


def _vae_seconds(cost: CostModel, params: GenerationParams, manifest: Manifest) -> float:
    return sum(cost.seconds(1, area) for area in vae_call_areas(params, manifest))
