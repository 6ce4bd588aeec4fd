"""Checks one row of a request, and makes a job of it."""

import secrets
from contextlib import suppress
from typing import Any

from PIL import Image, ImageOps

from ...client.errors import InvalidRequestError
from ...client.fields import FIELDS, Field, Values
from ..images.photos import Photo
from ..images.pictures import fit_mask, fit_photo
from ..images.tiles import tile_for
from ..models.architecture import Size
from ..sampling.schedulers import max_steps
from ..spec.manifest import Manifest
from ..text.emphasis import read_emphasis
from ..text.prompts import PromptTokenizer
from .cells import read_cell
from .job import Job, Plan
from .sizes import choose_size
from .task_rules import check_task, settle_task, unused_inputs

# By input: the job's array, and what shows through transparency. Black is no signal to a ControlNet.
_PHOTOS = {"init_image": ("photo", "white"), "control_image": ("control", "black")}


def check_row(cells: dict[str, Any], manifest: Manifest) -> Values:
    """The inputs that the row gives, as Python values. Quick: it reads only the photos' headers."""
    values = {name: value for name, cell in cells.items() if (value := _read(FIELDS[name], cell)) is not None}
    if "mask_image" in values and "init_image" not in values:
        raise InvalidRequestError("mask_image needs an init_image to repaint")
    check_task(values, manifest.architecture)
    if values.get("prompt_syntax") == "a1111":
        for name in ("prompt", "negative_prompt"):
            read_emphasis(name, values.get(name, ""))
    scheduler = values.get("scheduler", manifest.defaults.scheduler)
    steps, most = values.get("steps", manifest.defaults.steps), max_steps(scheduler, manifest)
    if most and steps > most:
        raise InvalidRequestError(f"steps must be from 1 to {most} with the scheduler {scheduler}, not {steps}")
    return values


def foresee_plan(values: Values, manifest: Manifest) -> Plan:
    """From the photo's header alone, which is enough to tell the work."""
    sizing = _sizing_photo(values)
    size = values[sizing].likely_size if sizing in values else None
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
    arrays: dict[str, Any] = {}
    sizing = _sizing_photo(values)
    photo, alpha = values[sizing].decode_with_alpha(_PHOTOS[sizing][1]) if sizing in values else (None, None)
    mask, repainted = _decode_mask(values, alpha if sizing == "init_image" else None)
    plan, warnings = _make_plan(
        {**values, "mask_image": mask} if mask else values, photo.size if photo else None, manifest
    )
    for name, (array, background) in _PHOTOS.items():
        if name in values:
            arrays[array] = fit_photo(photo or values[name].decode(background), plan.size)
            warnings += values[name].warnings
            photo = None
    if mask:
        arrays["mask"] = fit_mask(mask, plan.size)
        if "mask_image" not in values:
            warnings.append("init_image is partly transparent and has no mask, so only that part was repainted")
        elif not arrays["mask"].any():
            warnings.append(f"mask_image has no {repainted}, so nothing was repainted")
    unused = unused_inputs(plan, manifest.architecture)
    warnings += [f"{name} has no effect {reason}" for name, reason in unused.items() if name in values]
    prompts = {**({"negative_prompt": plan.negative_prompt} if plan.guided else {}), "prompt": plan.prompt}
    tokens, notes = tokenizer.tokenize(prompts, plan.prompt_syntax)
    if not plan.returns_photo and (tile := tile_for(plan, manifest)):
        notes.append(f"the VAE worked in tiles of {tile} px to save memory, which changes the picture slightly")
    arrays |= tokens
    return Job(plan, warnings + notes, **arrays)


def _decode_mask(values: Values, photo_alpha: Image.Image | None) -> tuple[Image.Image | None, str]:
    """White where it is repainted; and what stood for that in the file."""
    by_alpha = values.get("mask_format") == "alpha"
    if "mask_image" in values:
        mask, alpha = values["mask_image"].decode_with_alpha("black")
        return (
            (ImageOps.invert(alpha.convert("L")), "transparency")
            if by_alpha and alpha
            else (mask.convert("L"), "white")
        )
    # As in OpenAI's API, a photo with holes is its own mask.
    holes = ImageOps.invert(photo_alpha.convert("L")) if by_alpha and photo_alpha else None
    return holes if holes and any(holes.histogram()[128:]) else None, "transparency"


def _make_plan(values: Values, photo_size: Size | None, manifest: Manifest) -> tuple[Plan, list[str]]:
    defaults, architecture = manifest.defaults, manifest.architecture
    native = (architecture.native_width, architecture.native_height)
    asked = values.get("width"), values.get("height")
    size, warnings = choose_size(*asked, photo_size, native, manifest.limits, _sizing_photo(values))
    steps, scheduler = values.get("steps", defaults.steps), values.get("scheduler", defaults.scheduler)
    padded_width, padded_height = architecture.padded(size)
    plan = Plan(
        prompt=values.get("prompt", ""),
        negative_prompt=values.get("negative_prompt", ""),
        width=size[0],
        height=size[1],
        padded_width=padded_width,
        padded_height=padded_height,
        steps=steps,
        guidance_scale=values.get("guidance_scale", defaults.guidance_scale),
        seed=values.get("seed", secrets.randbelow(2**53)),
        scheduler=scheduler,
        guidance_cutoff=values.get("guidance_cutoff", defaults.guidance_cutoff),
        cache_interval=values.get("cache_interval", defaults.cache_interval),
        output_format=values.get("output_format", "png"),
        output_encoding=values.get("output_encoding", "base64"),
        prompt_syntax=values.get("prompt_syntax", "plain"),
        control_scale=values.get("control_scale", defaults.control_scale) if "control_image" in values else None,
        **settle_task(values, steps, scheduler, manifest),
    )
    return plan, warnings


def _sizing_photo(values: Values) -> str:
    """The input that gives the picture its size, if the row has it."""
    return "init_image" if "init_image" in values else "control_image"


def _read(field: Field, cell: Any) -> Any:
    value = read_cell(field, cell)
    return Photo(field.name, value) if value and field.kind == "photo" else value
