"""Checks one row of a request, and makes a job of it."""

import secrets
from contextlib import suppress
from typing import Any

from ..client.errors import InvalidRequestError
from ..client.fields import FIELDS, Field, Values
from .cells import read_cell
from .job import Job, Plan
from .manifest import Manifest
from .photos import Photo
from .pictures import fit_mask, fit_photo
from .prompts import PromptTokenizer
from .schedulers import max_steps
from .sizes import Size, choose_size


def check_row(cells: dict[str, Any], manifest: Manifest) -> Values:
    """The inputs that the row gives, as Python values. Quick: it reads only the photos' headers."""
    values = {name: value for name, cell in cells.items() if (value := _read(FIELDS[name], cell)) is not None}
    if "mask_image" in values and "init_image" not in values:
        raise InvalidRequestError("mask_image needs an init_image to repaint")
    scheduler = values.get("scheduler", manifest.defaults.scheduler)
    steps, most = values.get("steps", manifest.defaults.steps), max_steps(scheduler, manifest)
    if most and steps > most:
        raise InvalidRequestError(f"steps must be from 1 to {most} with the scheduler {scheduler}, not {steps}")
    return values


def foresee_plan(values: Values, manifest: Manifest) -> Plan:
    """From the photo's header alone, which is enough to tell the work."""
    size = values["init_image"].likely_size if "init_image" in values else None
    try:
        return _make_plan(values, size, manifest)[0]
    except InvalidRequestError:
        if size is None:
            raise
        # A PNG can say after its pixels that it is turned.
        with suppress(InvalidRequestError):
            return _make_plan(values, size[::-1], manifest)[0]
        raise


def make_job(values: Values, manifest: Manifest, tokenizer: PromptTokenizer) -> Job:
    """Decodes the photos, settles what the row left unsaid, and tokenises."""
    photo = values["init_image"].decode("white") if "init_image" in values else None
    plan, warnings = _make_plan(values, photo.size if photo else None, manifest)
    arrays = {}
    if photo:
        arrays["photo"] = fit_photo(photo, plan.size)
        del photo
        warnings += values["init_image"].warnings
    elif "strength" in values:
        warnings.append("strength has no effect without an init_image")
    if "mask_image" in values:
        arrays["mask"] = fit_mask(values["mask_image"].decode("black"), plan.size)
        if not arrays["mask"].any():
            warnings.append("mask_image has no white, so nothing was repainted")
    prompts = {"prompt": plan.prompt}
    if plan.guided:
        prompts = {"negative_prompt": plan.negative_prompt, **prompts}
    elif plan.negative_prompt:
        warnings.append("negative_prompt has no effect unless guidance_scale is above 1 and guidance_cutoff above 0")
    arrays["token_ids"], cut = tokenizer.tokenize(prompts)
    return Job(plan, warnings + cut, arrays=arrays)


def _make_plan(values: Values, photo_size: Size | None, manifest: Manifest) -> tuple[Plan, list[str]]:
    defaults, architecture = manifest.defaults, manifest.architecture
    native = (architecture.native_width, architecture.native_height)
    size, warnings = choose_size(values.get("width"), values.get("height"), photo_size, native, manifest.limits)
    usual_strength = defaults.strength_with_mask if "mask_image" in values else defaults.strength
    plan = Plan(
        prompt=values.get("prompt", ""),
        negative_prompt=values.get("negative_prompt", ""),
        width=size[0],
        height=size[1],
        steps=values.get("steps", defaults.steps),
        guidance_scale=values.get("guidance_scale", defaults.guidance_scale),
        strength=values.get("strength", usual_strength) if photo_size else None,
        seed=values.get("seed", secrets.randbelow(2**53)),
        scheduler=values.get("scheduler", defaults.scheduler),
        guidance_cutoff=values.get("guidance_cutoff", defaults.guidance_cutoff),
        cache_interval=values.get("cache_interval", defaults.cache_interval),
        output_format=values.get("output_format", "png"),
        output_encoding=values.get("output_encoding", "base64"),
    )
    return plan, warnings


def _read(field: Field, cell: Any) -> Any:
    value = read_cell(field, cell)
    return Photo(field.name, value) if value and field.kind == "photo" else value
