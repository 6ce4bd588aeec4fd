"""How an image is generated: encode the prompts and the init image, denoise, and decode."""

from collections.abc import Generator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from PIL import Image

from .calls import GraphCall, GraphCalls, run_alone
from .engines import Engine, Tensors
from .engines.device import Device
from .images.compositing import paste_back
from .images.enlarging import enlarge_latents, enlarge_pixels
from .images.pixels import from_vae_output, to_vae_input, upload_padded
from .images.resizing import Resizing
from .images.tiles import tile_for, tile_for_size
from .images.tiling import run_vae
from .loras.inputs import JobLoras, PipelineLoras
from .previews import PreviewMaker
from .request.job import Job
from .request.params import GenerationParams
from .sampling.sampler import Sampler, make_samplers
from .sampling.schedulers import count_denoiser_calls
from .sampling.tasks import INIT_IMAGE, INIT_LATENTS, MASKED_IMAGE
from .spec.capacity import text_batch_size
from .spec.manifest import Manifest
from .text.prompt_cache import CachedTextEncoder


def generation_calls(
    job: Job,
    samplers: list[Sampler],
    manifest: Manifest,
    device: Device,
    loras: JobLoras | None = None,
    previews: PreviewMaker | None = None,
) -> GraphCalls:
    """Yields every graph call of one image, and returns its 8-bit pixels. `samplers` has one for each pass.

    Nothing goes to the device before the first call has been answered. A pipeline that takes LoRAs needs `loras`,
    even for a job that has none.
    """
    params, architecture, first = job.params, manifest.architecture, samplers[0]

    # Encode the prompts. The token ids stay on the host, where the prompt cache can read them.
    assert job.token_ids is not None
    inputs = {"token_ids": torch.from_numpy(job.token_ids).flatten(0, 1)}
    if loras:
        inputs |= loras.text_encoder.as_input(len(inputs["token_ids"]))
    text = (yield GraphCall("text_encoder", inputs))["output"]

    # Encode the init image, if the task has one.
    init_pixels = mask = latent_mask = None
    if job.init_image is not None:
        init_pixels = to_vae_input(upload_padded(job.init_image, params.padded_size, device))
    if job.mask_image is not None:
        scale = architecture.vae_scale
        mask = _grow_to_latents(upload_padded(job.mask_image[..., None], params.padded_size, device), scale)
        latent_mask = mask[..., ::scale, ::scale].float()
    encoded = yield from _encode_images(first, init_pixels, mask, manifest, device)
    del init_pixels
    first.start(encoded, latent_mask)

    references = yield from _encode_references(job, encoded, manifest, device)
    fixed_inputs = architecture.reference_inputs(references, params.cfg_batch_size, device)
    if loras:
        fixed_inputs |= loras.denoiser.as_input(params.cfg_batch_size)

    versions = _prompt_version_by_call(job, manifest)
    denoise = partial(
        _denoise, text=text, fixed_inputs=fixed_inputs, previews=previews, manifest=manifest, device=device
    )
    yield from denoise(_for_first_pass(job, first.params), first, versions)

    # With hires, enlarge that and refine it. Prompt editing has ended by then.
    for second in samplers[1:]:
        second.start((yield from _enlarge(first, second, manifest, device)), None)
        yield from denoise(replace(job, params=second.params), second, {0: versions[max(versions)]})

    return from_vae_output((yield from _decode(samplers[-1], manifest)), params.size)


def safety_checker_calls(checker_input: np.ndarray, device: Device) -> GraphCalls:
    """Yields the one call to the safety checker, and returns its scores."""
    return (yield GraphCall("safety_checker", {"pixels": device.upload(checker_input)}))["output"][0]


def with_caches(
    engines: Mapping[str, Engine], manifest: Manifest, device: Device, loras: PipelineLoras | None
) -> dict[str, Engine]:
    """Returns the engines that `generation_calls` is written for: the graphs', behind the LoRA and prompt caches."""
    wrapped = dict(engines)
    if loras:
        wrapped = loras.wrap(wrapped)
    text_encoder = CachedTextEncoder(wrapped["text_encoder"], device, text_batch_size(manifest.architecture))
    return wrapped | {"text_encoder": text_encoder}


def generate(
    job: Job, manifest: Manifest, engines: Mapping[str, Engine], device: Device, loras: PipelineLoras | None = None
) -> np.ndarray:
    """Generates one whole image, with no server and no batching."""
    if not job.params.returns_init_image:
        job_loras = loras.open(job.params.loras) if loras else None
        calls = generation_calls(job, make_samplers(job.params, manifest, device), manifest, device, job_loras)
        job = replace(job, output_image=run_alone(calls, with_caches(engines, manifest, device, loras), device))
    return paste_back(job)


def _denoise(
    job: Job,
    sampler: Sampler,
    versions: dict[int, int],
    text: torch.Tensor,
    fixed_inputs: Tensors,
    previews: PreviewMaker | None,
    manifest: Manifest,
    device: Device,
) -> Generator[GraphCall, Tensors, None]:
    """The denoising loop. The conditioning is set at the first step, and again wherever prompt editing changes it."""
    text_by_version = text.chunk(job.prompt_version_count)
    current_version = None
    while sampler.steps_left:
        version = versions.get(sampler.steps_done)
        if version is not None and version != current_version:
            current_version = version
            versioned_job = job.with_prompt_version(version)
            sampler.conditioning = manifest.architecture.conditioning(versioned_job, text_by_version[version], device)
            sampler.conditioning |= fixed_inputs
        outputs = yield sampler.next_call()
        if previews:
            previews.observe(sampler, outputs)
        sampler.advance(outputs)


def _decode(sampler: Sampler, manifest: Manifest) -> GraphCalls:
    """Runs the VAE's decoder on the latents that a pass has ended with."""
    tile, architecture = tile_for(sampler.params, manifest), manifest.architecture
    latent_tile = tile // architecture.vae_scale if tile else None
    return run_vae("vae_decoder", "latents", architecture.from_latents(sampler.latents), latent_tile)


def _for_first_pass(job: Job, params: GenerationParams) -> Job:
    """Returns the job at the first pass's size. A control image is padded where the enlarging will crop."""
    if job.control_image is None or params.size == job.params.size:
        return replace(job, params=params)
    resizing = Resizing.choose(job.params.size, params.size, "pad")
    control_image = resizing.resize_image(Image.fromarray(job.control_image), pad_with_black=True)
    return replace(job, params=params, control_image=control_image)


def _enlarge(
    first: Sampler, second: Sampler, manifest: Manifest, device: Device
) -> Generator[GraphCall, Tensors, Tensors]:
    """Returns what the second pass starts from."""
    if second.params.hires_upscaler == "latent":
        latents = enlarge_latents(first.latents, first.params, second.params, manifest.architecture, device)
        return {INIT_LATENTS: latents} | (yield from _encode_images(second, None, None, manifest, device))
    pixels = enlarge_pixels((yield from _decode(first, manifest)), first.params, second.params, device)
    return (yield from _encode_images(second, pixels, None, manifest, device))


def _prompt_version_by_call(job: Job, manifest: Manifest) -> dict[int, int]:
    """Maps each step's first denoiser call to its prompt version. Some schedulers make several calls a step."""
    versions = enumerate(job.prompt_versions or [0])
    return {count_denoiser_calls(job.params, manifest, step): version for step, version in versions}


def _grow_to_latents(mask: torch.Tensor, scale: int) -> torch.Tensor:
    """Grows a mask to every latent that it touches. diffusers samples one pixel of each, and misses thin strokes."""
    touched = torch.nn.functional.max_pool2d(mask.float(), scale) > 0
    return touched.repeat_interleave(scale, 2).repeat_interleave(scale, 3)


def _encode_images(
    sampler: Sampler, init_pixels: torch.Tensor | None, mask: torch.Tensor | None, manifest: Manifest, device: Device
) -> Generator[GraphCall, Tensors, Tensors]:
    """Runs the VAE's encoder on each image that the task wants: the init image, or it with its mask blanked."""
    wanted, (width, height) = sampler.task.images_to_encode, sampler.params.padded_size
    images = {}
    if INIT_IMAGE in wanted and init_pixels is not None:
        images[INIT_IMAGE] = init_pixels
    if MASKED_IMAGE in wanted:
        if mask is None or init_pixels is None:
            images[MASKED_IMAGE] = torch.zeros((1, 3, height, width), device=device.torch_device)
        else:
            images[MASKED_IMAGE] = init_pixels.masked_fill(mask, 0)
    encoded = {}
    for name, pixels in images.items():
        encoded[name] = yield from run_vae("vae_encoder", "pixels", pixels, tile_for(sampler.params, manifest))
    return encoded


def _encode_references(
    job: Job, encoded: Tensors, manifest: Manifest, device: Device
) -> Generator[GraphCall, Tensors, list[torch.Tensor]]:
    """Returns the latents of the photos that the denoiser looks at. `encoded` has the init image's already."""
    references = []
    for photo in job.reference_images:
        if photo is None:
            references.append(encoded[INIT_IMAGE])
            continue
        size = manifest.architecture.padded((photo.shape[1], photo.shape[0]))
        pixels = to_vae_input(upload_padded(photo, size, device))
        references.append((yield from run_vae("vae_encoder", "pixels", pixels, tile_for_size(size, manifest))))
    return references
