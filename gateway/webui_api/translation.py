"""Turns WebUI's fields into a pipeline's inputs, and the names in the pipeline's messages back into fields."""

from dataclasses import dataclass

from ...client.fields import Values
from ...client.schemas import PipelineDescription
from ..errors import ApiError, bad_request
from .fields import OWN_INPUTS, Img2Img, Request, Txt2Img
from .options import Options, check_clip_skip
from .samplers import choose_scheduler
from .sizes import Sizes, choose_sizes

# By WebUI's number. Its fourth mode scales the latents.
RESIZE_MODES = ("stretch", "crop", "pad")
# WebUI's upscaler "None" is Lanczos too.
UPSCALERS = {"Latent": "latent", "Lanczos": "lanczos", "None": "lanczos"}
# That of WebUI, webuiapi and SillyTavern, and that of LibreChat.
_STOCK_CFG_SCALES = (7, 4.5)
_PREVIEWS_PER_PICTURE = 5
_FIELD_BY_INPUT = {
    "guidance_scale": "cfg_scale",
    "image_guidance_scale": "image_cfg_scale",
    "strength": "denoising_strength",
    "scheduler": "sampler_name",
    "init_image": "init_images",
    "mask_image": "mask",
    "loras": "prompt",
    "hires": "enable_hr",
    "hires_strength": "denoising_strength",
    "hires_steps": "hr_second_pass_steps",
    "hires_upscaler": "hr_upscaler",
    "first_pass_width": "width",
    "first_pass_height": "height",
}


@dataclass(frozen=True)
class Translation:
    """A request in the pipeline's terms. `inpainting.py` adds what a mask needs."""

    inputs: Values
    # None if the size is left to the pipeline.
    sizes: Sizes | None
    # Where the pictures differ from what was asked.
    warnings: list[str]


def translate(request: Request, options: Options, description: PipelineDescription) -> Translation:
    """Raises for a field that this pipeline can't honour, unless its value is one that clients send unasked."""
    scheduler, warnings = choose_scheduler(request, description)
    guidance, guidance_warnings = _guidance_inputs(request, description)
    warnings += guidance_warnings
    warnings += check_clip_skip("clip_skip", request.clip_skip, description)
    warnings += check_clip_skip("CLIP_stop_at_last_layers", options.CLIP_stop_at_last_layers, description)
    if request.save_images:
        warnings.append("save_images has no effect, since this server keeps none of these pictures")
    inputs: Values = {
        "prompt": request.prompt,
        "prompt_syntax": "a1111",
        "output_format": "png",
        "scheduler": scheduler,
        "steps": request.steps or None,
        "seed": None if request.seed == -1 else request.seed,
        **guidance,
        **{name: getattr(request, name) for name in OWN_INPUTS},
    }
    if options.live_previews_enable and "previews" in description["inputs"]:
        inputs["previews"] = _PREVIEWS_PER_PICTURE
    elif options.live_previews_enable:
        warnings.append("live_previews_enable has no effect, since this pipeline sends no previews")
    sizes = None
    if request.width or request.height or (isinstance(request, Txt2Img) and request.enable_hr):
        sizes = choose_sizes(request, description)
        inputs["width"], inputs["height"] = sizes.drawn
    if isinstance(request, Txt2Img):
        inputs |= _second_pass_inputs(request, sizes, description)
    elif isinstance(request, Img2Img):
        inputs |= _photo_inputs(request, description)
    return Translation({name: value for name, value in inputs.items() if value is not None}, sizes, warnings)


def message_as_sent(message: str) -> str:
    """A pipeline's errors and warnings start with the input's name, which this replaces with the field's."""
    subject, space, rest = message.partition(" ")
    return _FIELD_BY_INPUT.get(subject, subject) + space + rest


def error_as_sent(error: ApiError) -> ApiError:
    if error.param in _FIELD_BY_INPUT:
        return bad_request(message_as_sent(str(error)), _FIELD_BY_INPUT[error.param])
    return error


def _guidance_inputs(request: Request, description: PipelineDescription) -> tuple[Values, list[str]]:
    inputs: Values = {"guidance_scale": request.cfg_scale, "negative_prompt": request.negative_prompt or None}
    warnings = []
    if "guidance_scale" not in description["inputs"] and request.cfg_scale in _STOCK_CFG_SCALES:
        inputs["guidance_scale"] = None
        warnings.append(f"cfg_scale has no effect on {description['family']}")
    elif request.cfg_scale is not None and request.cfg_scale < 1:
        warnings.append("cfg_scale below 1 turns guidance off, as 1 does")
    # Some clients always send one.
    if "negative_prompt" not in description["inputs"] and request.negative_prompt:
        inputs["negative_prompt"] = None
        warnings.append(f"negative_prompt has no effect on {description['family']}")
    return inputs, warnings


def _second_pass_inputs(request: Txt2Img, sizes: Sizes | None, description: PipelineDescription) -> Values:
    if not request.enable_hr:
        # If the field was left out, the pipeline's default holds.
        return {"hires": 0} if request.enable_hr is False and "hires" in description["inputs"] else {}
    if request.hr_upscaler not in UPSCALERS:
        message = f"hr_upscaler must be one of {', '.join(UPSCALERS)}, not {request.hr_upscaler[:40]!r}"
        raise bad_request(message, "hr_upscaler")
    assert sizes
    return {
        "hires": 1,
        "first_pass_width": sizes.drawn_first_pass[0],
        "first_pass_height": sizes.drawn_first_pass[1],
        "hires_strength": request.denoising_strength,
        "hires_steps": request.hr_second_pass_steps or request.steps or description["defaults"]["steps"],
        "hires_upscaler": UPSCALERS[request.hr_upscaler],
    }


def _photo_inputs(request: Img2Img, description: PipelineDescription) -> Values:
    if request.resize_mode >= len(RESIZE_MODES):
        raise bad_request("resize_mode must be 0, 1 or 2; this server doesn't scale a photo's latents", "resize_mode")
    # Latent noise and latent nothing. At a strength of 1, nothing is left of what was under the mask in any case.
    if request.mask and request.inpainting_fill > 1 and request.denoising_strength < 1:
        raise bad_request("inpainting_fill must be 0 or 1, unless denoising_strength is 1", "inpainting_fill")
    return {
        "init_image": request.init_images[0],
        "resize_mode": RESIZE_MODES[request.resize_mode],
        "strength": request.denoising_strength,
        # WebUI, too, passes over it unless the model is InstructPix2Pix.
        "image_guidance_scale": request.image_cfg_scale if "image_guidance_scale" in description["inputs"] else None,
    }
