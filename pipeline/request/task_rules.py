"""Which inputs each kind of model needs, what it makes of them, and which it ignores."""

from ...client.errors import InvalidRequestError
from ...client.fields import FIELDS, HIRES_INPUTS, REFERENCE_IMAGES, Values
from ..models.architecture import INSTRUCT
from ..sampling.schedulers import NAMED_SCHEDULERS, find_incompatibility, max_steps, usable_schedulers
from ..spec.manifest import Manifest
from .params import GenerationParams


def supported_inputs(manifest: Manifest) -> list[str]:
    """The inputs that can have an effect on this pipeline's images."""
    architecture, unsupported = manifest.architecture, set()
    if not manifest.hooks:
        unsupported.add("extra")
    if architecture.denoiser_type == INSTRUCT:
        unsupported |= {"strength", "hires", *HIRES_INPUTS}
    else:
        unsupported.add("image_guidance_scale")
    if not architecture.has_controlnet:
        unsupported |= {"control_image", "control_scale"}
    if not architecture.loras:
        unsupported.add("loras")
    if architecture.has_built_in_guidance:
        unsupported |= {"negative_prompt", "guidance_cutoff"}
    if not architecture.takes_guidance_scale:
        unsupported.add("guidance_scale")
    if not architecture.max_references:
        unsupported.update(REFERENCE_IMAGES)
    if why_no_previews(manifest):
        unsupported.add("previews")
    return [name for name in FIELDS if name not in unsupported]


def why_no_previews(manifest: Manifest) -> str | None:
    """Returns the end of a sentence that starts "previews has no effect", if the pipeline sends none."""
    if not manifest.preview_decoder:
        return "until the pipeline is exported again"
    # The hook may be there to hide something, or to add a watermark.
    if manifest.has_hook("after"):
        return "on a pipeline with an after hook, since they would show what the hook has not seen"
    return None


def required_inputs(manifest: Manifest) -> list[str]:
    required = []
    # A `before` hook may supply the prompt.
    if manifest.defaults.prompt is None and not manifest.has_hook("before"):
        required.append("prompt")
    if manifest.architecture.denoiser_type == INSTRUCT:
        required.append("init_image")
    return required


def check_task(values: Values, manifest: Manifest) -> None:
    """Rejects a row that lacks an input the model needs, or has one that it can't take."""
    architecture = manifest.architecture
    if "prompt" not in values and manifest.defaults.prompt is None:
        raise InvalidRequestError("prompt is required, since the pipeline has no default prompt; it may be empty")
    _reject_unusable_inputs(values, manifest)
    for name in REFERENCE_IMAGES:
        if name in values and "init_image" not in values:
            raise InvalidRequestError(f"{name} needs an init_image, which is the first photo of an edit")
    if "control_image" in values and not architecture.has_controlnet:
        raise InvalidRequestError("control_image needs a pipeline that was exported with --controlnet")
    if architecture.denoiser_type == INSTRUCT and "init_image" not in values:
        raise InvalidRequestError("init_image is required: this model edits a photo as the prompt tells it to")


def _reject_unusable_inputs(values: Values, manifest: Manifest) -> None:
    """A value that asks for nothing is let through, so that an image's `info` can be sent back as it is."""
    suspects = set(REFERENCE_IMAGES)
    if manifest.architecture.rejects_unusable_inputs:
        # What these lack is settled at export, as their own messages say.
        suspects = FIELDS.keys() - {"loras", "extra", "previews"}
    usable = supported_inputs(manifest)
    for name, value in values.items():
        if name not in suspects or name in usable:
            continue
        is_off = (name == "guidance_scale" and value <= 1) or (isinstance(value, str) and not value.strip())
        if not is_off and value != getattr(manifest.defaults, name, None):
            raise InvalidRequestError(f"{name} can't be used with {manifest.family}, which takes {', '.join(usable)}")


def check_scheduler(name: str, manifest: Manifest) -> None:
    if name not in (usable := usable_schedulers(manifest)):
        need = find_incompatibility(NAMED_SCHEDULERS[name][0], manifest.scheduler_config) or "flow matching"
        raise InvalidRequestError(f"scheduler {name} can't sample a model with {need}; use {', '.join(usable)}")


def resolve_task_params(values: Values, steps: int, scheduler: str, manifest: Manifest) -> Values:
    """Returns the fields of GenerationParams that depend on the task."""
    architecture, defaults = manifest.architecture, manifest.defaults
    is_guided = values.get("guidance_scale", defaults.guidance_scale) > 1
    strength = image_guidance_scale = None
    if architecture.denoiser_type == INSTRUCT:
        image_guidance_scale = values.get("image_guidance_scale", defaults.image_guidance_scale)
        is_guided = is_guided and image_guidance_scale >= 1
    elif "mask_image" in values:
        strength = values.get("strength", defaults.strength_with_mask)
    elif "init_image" in values:
        strength = values.get("strength", defaults.strength)
    # As in diffusers, only plain image-to-image does, and only where the schedule has enough steps.
    may_spread = architecture.spreads_steps_over_strength and not values.keys() & {"mask_image", "control_image"}
    max_spread_steps = int((max_steps(scheduler, manifest) or 0) * (strength or 0))
    return {
        "strength": strength,
        "image_guidance_scale": image_guidance_scale,
        "cfg_batch_size": architecture.cfg_batch_size if is_guided else 1,
        "runs_all_steps": may_spread and steps <= max_spread_steps,
        "rounds_steps_up": architecture.is_flow_matching,
    }


def unused_inputs(params: GenerationParams, values: Values, manifest: Manifest) -> dict[str, str]:
    """Returns the inputs that have no effect on this image, each with the reason."""
    architecture, unused = manifest.architecture, {}
    if architecture.denoiser_type == INSTRUCT:
        unused["strength"] = "on InstructPix2Pix; use image_guidance_scale"
        if not params.guided:
            reason = "unless guidance_scale is above 1, image_guidance_scale at least 1 and guidance_cutoff above 0"
            unused |= {"image_guidance_scale": reason, "negative_prompt": reason}
    else:
        unused["image_guidance_scale"] = "unless the model is InstructPix2Pix"
        if params.strength is None:
            unused["strength"] = "without an init_image"
        if architecture.has_built_in_guidance:
            unused["negative_prompt"] = "on a model that has its guidance built in"
        elif not params.guided:
            unused["negative_prompt"] = "unless guidance_scale is above 1 and guidance_cutoff above 0"
    if params.control_scale is None:
        unused["control_scale"] = "without a control_image"
    if params.restore_size and "init_image" not in values:
        unused["restore_size"] = "without an init_image"
    if values.get("extra") and not manifest.hooks:
        unused["extra"] = "unless the pipeline was exported with --hooks"
    if values.get("previews") and (why := why_no_previews(manifest)):
        unused["previews"] = why
    return unused
