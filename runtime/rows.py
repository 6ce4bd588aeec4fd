"""Checks one row of a request, and makes a job of it."""

import secrets
from typing import Any

import numpy as np

from ..client.errors import InvalidRequestError
from ..client.fields import FIELDS, MAX_PROMPT_CHARACTERS, Field, Values
from .job import Job, Plan
from .manifest import Manifest
from .photos import Photo
from .pictures import fit_mask, fit_photo
from .prompts import PromptTokenizer
from .schedulers import max_steps
from .sizes import choose_size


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


def make_job(values: Values, manifest: Manifest, tokenizer: PromptTokenizer) -> Job:
    """Decodes the photos, settles what the row left unsaid, and tokenises."""
    defaults, architecture = manifest.defaults, manifest.architecture
    photo = values["init_image"].decode("white") if "init_image" in values else None
    size, warnings = choose_size(
        values.get("width"),
        values.get("height"),
        photo.size if photo else None,
        (architecture.native_width, architecture.native_height),
        manifest.limits,
    )
    arrays = {}
    strength = None
    if photo:
        arrays["photo"] = fit_photo(photo, size)
        del photo
        warnings += values["init_image"].warnings
        strength = values.get("strength", defaults.strength_with_mask if "mask_image" in values else defaults.strength)
    elif "strength" in values:
        warnings.append("strength has no effect without an init_image")
    if "mask_image" in values:
        arrays["mask"] = fit_mask(values["mask_image"].decode("black"), size)
        if not arrays["mask"].any():
            warnings.append("mask_image has no white, so nothing was repainted")
    plan = Plan(
        prompt=values.get("prompt", ""),
        negative_prompt=values.get("negative_prompt", ""),
        width=size[0],
        height=size[1],
        steps=values.get("steps", defaults.steps),
        guidance_scale=values.get("guidance_scale", defaults.guidance_scale),
        strength=strength,
        seed=values.get("seed", secrets.randbelow(2**53)),
        scheduler=values.get("scheduler", defaults.scheduler),
        output_format=values.get("output_format", "png"),
        output_encoding=values.get("output_encoding", "base64"),
    )
    prompts = {"prompt": plan.prompt}
    if plan.guided:
        prompts = {"negative_prompt": plan.negative_prompt, **prompts}
    elif plan.negative_prompt:
        warnings.append("negative_prompt has no effect unless guidance_scale is above 1")
    arrays["token_ids"], cut = tokenizer.tokenize(prompts)
    return Job(plan, warnings + cut, arrays=arrays)


def _read(field: Field, cell: Any) -> Any:
    if field.datatype == "BYTES":
        if not cell:
            return None
        return Photo(field.name, cell) if field.kind == "photo" else _read_text(field, cell)
    # The shortest decimal: as a double, FP32's 0.7 is 0.69999999, which would lose a step.
    number = int(cell) if field.kind == "integer" else float(str(np.float32(cell)))
    if number == -1:
        return None
    if field.bounds and not field.bounds[0] <= number <= field.bounds[1]:
        raise InvalidRequestError(f"{field.name} must be {field.allowed}, not {number}")
    return number


def _read_text(field: Field, cell: bytes) -> str:
    too_long = InvalidRequestError(f"{field.name} must be {field.allowed}; this one is longer")
    if len(cell) > 4 * MAX_PROMPT_CHARACTERS:
        raise too_long
    try:
        text = cell.decode("utf-8")
    except UnicodeDecodeError as error:
        raise InvalidRequestError(
            f"{field.name} must be {field.allowed}; byte {error.start} is not valid UTF-8"
        ) from None
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise too_long
    if field.choices and text not in field.choices:
        raise InvalidRequestError(f"{field.name} must be {field.allowed}, not {text[:40]!r}")
    return text
