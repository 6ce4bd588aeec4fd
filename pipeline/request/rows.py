"""Validates one row of a request, and makes a job of it."""

import math
import secrets
from contextlib import suppress
from typing import Any

from ...client.errors import InvalidRequestError
from ...client.fields import FIELDS, Values
from ...client.loras import format_loras, select_loras, without_tags
from ..images.tiles import tile_for
from ..models.architecture import Size
from ..sampling.schedulers import max_steps
from ..spec.manifest import Defaults, Manifest
from ..text.prompts import PromptTokenizer, check_prompt
from .hires import resolve_hires_params, unused_hires_inputs
from .input_values import read_input
from .job import Job
from .params import GenerationParams
from .references import reference_area
from .resized_inputs import ResizedInputs, resize_inputs, with_own_mask
from .sizes import is_restored, output_size, resize_mode_of, sizing_input
from .task_rules import check_scheduler, check_task, resolve_task_params, unused_inputs, why_no_previews


def check_row(raw_values: dict[str, Any], manifest: Manifest) -> Values:
    """Returns the inputs that the row gives, as Python values. It is quick, since it reads only images' headers."""
    values = read_row(raw_values, manifest)
    check_values(values, manifest)
    return values


def read_row(raw_values: dict[str, Any], manifest: Manifest) -> Values:
    """The first half of `check_row`, which checks each input by itself."""
    values = {name: read_input(FIELDS[name], raw_value) for name, raw_value in raw_values.items()}
    values = {name: value for name, value in values.items() if value is not None}
    # An empty prompt asks for the default, as any empty input does. Where there is none, it is a prompt.
    if "prompt" in raw_values and manifest.defaults.prompt is None:
        values.setdefault("prompt", "")
    return values


def check_values(values: Values, manifest: Manifest) -> None:
    """The second half of `check_row`, which checks the inputs against each other and the pipeline."""
    if "mask_image" in values and "init_image" not in values:
        raise InvalidRequestError("mask_image needs an init_image to repaint")
    check_task(values, manifest)
    for name, text in resolve_prompts(values, manifest.defaults).items():
        check_prompt(name, text, values.get("prompt_syntax", "plain"))
    select_loras(values.get("loras", ""), values.get("prompt", ""))
    scheduler = values.get("scheduler", manifest.defaults.scheduler)
    check_scheduler(scheduler, manifest)
    steps, most = values.get("steps", manifest.defaults.steps), max_steps(scheduler, manifest)
    if most and steps > most:
        raise InvalidRequestError(f"steps must be from 1 to {most} with the scheduler {scheduler}, not {steps}")


def resolve_prompts(values: Values, defaults: Defaults) -> dict[str, str]:
    """Returns the row's `prompt` and `negative_prompt`. A blank one, such as a space, turns a default off."""
    prompts = {}
    for name, default in (("prompt", defaults.prompt), ("negative_prompt", defaults.negative_prompt)):
        prompts[name] = values.get(name, default or "")
        # Exactly as if there were no default: to SDXL, an empty negative prompt is not the same as a space.
        if default and prompts[name].isspace():
            prompts[name] = ""
    return prompts


def predict_params(values: Values, manifest: Manifest) -> GenerationParams:
    """Returns the row's parameters from its images' headers alone, which is enough to predict the work.

    The region around a big photo's mask is not known yet, so it is taken to be the whole photo.
    """

    def params_for(input_size: Size | None) -> GenerationParams:
        size, _ = output_size(values, input_size, manifest)
        restored_size = None
        if input_size and "init_image" in values and is_restored(values, "mask_image" in values, input_size, manifest):
            restored_size = input_size
        return _resolve_params(values, size, restored_size, manifest)

    if sizing_input(values) not in values:
        return params_for(None)
    width, height = values[sizing_input(values)].upright_size
    try:
        return params_for((width, height))
    except InvalidRequestError:
        # A PNG can say after its pixels that it is rotated.
        with suppress(InvalidRequestError):
            return params_for((height, width))
        raise


def make_job(
    values: Values, manifest: Manifest, tokenizer: PromptTokenizer, images: ResizedInputs | None = None
) -> Job:
    """Fills in the row's defaults and tokenises its prompts. It decodes the input images, unless it is given them."""
    images = images or resize_inputs(values, manifest)
    values = with_own_mask(values, images)
    restored_size = None
    if images.restoring:
        restored_size = images.restoring.photo_size
    params, warnings = _resolve_params(values, images.size, restored_size, manifest), list(images.warnings)
    unused = unused_inputs(params, values, manifest) | unused_hires_inputs(params, values, manifest)
    warnings += [f"{name} has no effect {reason}" for name, reason in unused.items() if name in values]
    if not params.returns_init_image and (tile := tile_for(params, manifest)):
        warnings.append(f"the VAE worked in tiles of {tile} px to save memory, which changes the picture slightly")
    prompts = {"prompt": without_tags(params.prompt)}
    if params.guided:
        prompts = {"negative_prompt": params.negative_prompt, **prompts}
    return Job(params, warnings, **images.arrays, **tokenizer.tokenize(prompts, params.prompt_syntax, params.steps_run))


def _resolve_params(values: Values, size: Size, restored_size: Size | None, manifest: Manifest) -> GenerationParams:
    defaults, architecture = manifest.defaults, manifest.architecture
    steps, scheduler = values.get("steps", defaults.steps), values.get("scheduler", defaults.scheduler)
    padded_width, padded_height = architecture.padded(size)
    control_scale = None
    if "control_image" in values:
        control_scale = values.get("control_scale", defaults.control_scale)
    prompts = resolve_prompts(values, defaults)
    return GenerationParams(
        prompt=prompts["prompt"],
        negative_prompt=prompts["negative_prompt"],
        loras=format_loras(select_loras(values.get("loras", ""), prompts["prompt"])),
        width=size[0],
        height=size[1],
        padded_width=padded_width,
        padded_height=padded_height,
        resize_mode=resize_mode_of(values),
        restore_size=values.get("restore_size", 0),
        restored_area=math.prod(restored_size or [0]),
        steps=steps,
        guidance_scale=values.get("guidance_scale", defaults.guidance_scale),
        seed=values.get("seed", secrets.randbelow(2**53)),
        scheduler=scheduler,
        guidance_cutoff=values.get("guidance_cutoff", defaults.guidance_cutoff),
        cache_interval=values.get("cache_interval", defaults.cache_interval),
        output_format=values.get("output_format", "png"),
        output_encoding=values.get("output_encoding", "base64"),
        prompt_syntax=values.get("prompt_syntax", "plain"),
        control_scale=control_scale,
        reference_area=reference_area(values, size, manifest),
        previews=0 if why_no_previews(manifest) else values.get("previews", 0),
        **resolve_hires_params(values, size, steps, scheduler, manifest),
        **resolve_task_params(values, steps, scheduler, manifest),
    )
