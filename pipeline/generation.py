"""How a picture is made: encode the prompts and the photo, denoise, and decode."""

from collections.abc import Generator, Mapping
from dataclasses import replace

import numpy as np
import torch

from .calls import GraphCall, GraphCalls, run_alone
from .engines import Engine, Tensors
from .engines.device import Device
from .images.compositing import paste_back
from .images.pixels import from_vae_output, to_vae_input, upload_padded
from .images.tiles import tile_for
from .images.tiling import run_vae
from .request.job import Job
from .sampling.sampler import Sampler
from .sampling.schedulers import count_denoiser_calls
from .sampling.tasks import INIT_IMAGE, MASKED_IMAGE
from .spec.manifest import Manifest


def generation_calls(job: Job, sampler: Sampler, manifest: Manifest, device: Device) -> GraphCalls:
    """Returns the picture's 8-bit pixels. Nothing goes to the device before the first call is answered."""
    params, architecture, tile = job.params, manifest.architecture, tile_for(job.params, manifest)
    scale = architecture.vae_scale
    assert job.token_ids is not None
    # They stay on the host, where the cache of prompts can read them.
    token_ids = torch.from_numpy(job.token_ids).flatten(0, 1)
    text = (yield GraphCall("text_encoder", {"token_ids": token_ids}))["output"]

    mask = None
    if job.mask_image is not None:
        mask = _grow_to_latents(upload_padded(job.mask_image[..., None], params.padded_size, device), scale)
    encoded = yield from _encode_images(job, sampler.task.images_to_encode, mask, tile, device)
    latent_mask = None if mask is None else mask[..., ::scale, ::scale].float()

    sampler.start(encoded, latent_mask)
    versions, version = _prompt_version_by_call(job, manifest), -1
    texts = text.chunk(max(job.prompt_versions, default=0) + 1)
    while sampler.steps_left:
        if (wanted := versions.get(sampler.steps_done, version)) != version:
            version = wanted
            sampler.conditioning = architecture.conditioning(job.with_prompt_version(version), texts[version], device)
        sampler.advance((yield sampler.next_call()))

    latents = architecture.from_latents(sampler.latents)
    decoded = yield from run_vae("vae_decoder", "latents", latents, tile and tile // scale)
    return from_vae_output(decoded, params.size)


def safety_checker_calls(checker_input: np.ndarray, device: Device) -> GraphCalls:
    """Returns the safety checker's scores."""
    return (yield GraphCall("safety_checker", {"pixels": device.upload(checker_input)}))["output"][0]


def generate(job: Job, manifest: Manifest, engines: Mapping[str, Engine], device: Device) -> np.ndarray:
    """One whole picture, with no server and no batching."""
    if not job.params.returns_init_image:
        calls = generation_calls(job, Sampler(job.params, manifest, device), manifest, device)
        job = replace(job, output_image=run_alone(calls, engines, device))
    return paste_back(job)


def _prompt_version_by_call(job: Job, manifest: Manifest) -> dict[int, int]:
    """By each step's first call to the denoiser, since some schedulers make several a step."""
    versions = enumerate(job.prompt_versions or [0])
    return {count_denoiser_calls(job.params, manifest, step): version for step, version in versions}


def _grow_to_latents(mask: torch.Tensor, scale: int) -> torch.Tensor:
    """Out to every latent that it touches. diffusers looks at one pixel of each, and so misses a thin stroke."""
    touched = torch.nn.functional.max_pool2d(mask.float(), scale) > 0
    return touched.repeat_interleave(scale, 2).repeat_interleave(scale, 3)


def _encode_images(
    job: Job, wanted: tuple[str, ...], mask: torch.Tensor | None, tile: int | None, device: Device
) -> Generator[GraphCall, Tensors, Tensors]:
    width, height = job.params.padded_size
    photos = {}
    if wanted and job.init_image is not None:
        photos[INIT_IMAGE] = to_vae_input(upload_padded(job.init_image, (width, height), device))
    if MASKED_IMAGE in wanted and mask is None:
        photos[MASKED_IMAGE] = torch.zeros((1, 3, height, width), device=device.torch_device)
    elif MASKED_IMAGE in wanted and mask is not None:
        photos[MASKED_IMAGE] = photos[INIT_IMAGE].masked_fill(mask, 0)
    encoded = {}
    for name in wanted:
        encoded[name] = yield from run_vae("vae_encoder", "pixels", photos[name], tile)
    return encoded
