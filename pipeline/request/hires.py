"""Large images in two passes, as in AUTOMATIC1111's hires fix: draw at the native size, enlarge, and refine."""

import math
from dataclasses import replace

from ...client.errors import InvalidRequestError
from ...client.fields import HIRES_INPUTS, Values
from ..models.architecture import Size
from ..sampling.schedulers import max_steps
from ..spec.manifest import Manifest
from .params import GenerationParams

# Up to this many times its native area, such as 512x768 for SD 1.5, a model draws well in one pass.
_MAX_ONE_PASS_AREA = 1.5
_DEFAULT_STRENGTH = 0.5
_LONGEST_SCHEDULE = 500


def resolve_hires_params(values: Values, size: Size, steps: int, scheduler: str, manifest: Manifest) -> Values:
    """Returns the fields of GenerationParams that are about two passes, or none if the image takes one."""
    if "init_image" in values or not values.get("hires", manifest.defaults.hires):
        return {}
    first_size = _first_pass_size(values, size, manifest)
    if first_size is None:
        return {}
    strength = values.get("hires_strength", _DEFAULT_STRENGTH)
    if not strength:
        raise InvalidRequestError("hires_strength must be above 0, or the second pass would refine nothing")
    hires_steps = values.get("hires_steps", int(steps * strength))
    return {
        "first_pass_width": first_size[0],
        "first_pass_height": first_size[1],
        "hires_strength": strength,
        "hires_steps": max(1, min(hires_steps, int(_longest_schedule(scheduler, manifest) * strength))),
        "hires_upscaler": values.get("hires_upscaler", "lanczos"),
    }


def unused_hires_inputs(params: GenerationParams, values: Values, manifest: Manifest) -> dict[str, str]:
    """Returns those of the inputs about two passes that have no effect on this image, each with the reason."""
    if params.hires:
        return {}
    if not values.get("hires", manifest.defaults.hires):
        return dict.fromkeys(HIRES_INPUTS, "unless hires is 1")
    reason = "with an init_image" if "init_image" in values else "at a size that the model draws well in one pass"
    return dict.fromkeys(("hires", *HIRES_INPUTS), reason)


def passes_of(params: GenerationParams, manifest: Manifest) -> list[GenerationParams]:
    """Returns the parameters of each pass. With two, the first is text-to-image and the second image-to-image."""
    if not params.hires:
        return [params]
    width, height = params.first_pass_width, params.first_pass_height
    strength, steps_run = params.hires_strength, params.hires_steps
    assert width and height and strength and steps_run
    padded_width, padded_height = manifest.architecture.padded((width, height))
    first = replace(params, width=width, height=height, padded_width=padded_width, padded_height=padded_height)
    # Image-to-image runs the end of a longer schedule.
    longest = _longest_schedule(params.scheduler, manifest)
    steps = next((steps for steps in range(steps_run, longest) if steps * strength >= steps_run), longest)
    return [first, replace(params, steps=steps, strength=strength, runs_all_steps=False, rounds_steps_up=False)]


def _first_pass_size(values: Values, size: Size, manifest: Manifest) -> Size | None:
    """Returns the size that the row asks for, or else the native area in the image's shape, if that is much less."""
    width, height = values.get("first_pass_width"), values.get("first_pass_height")
    for axis, side, whole in (("width", width, size[0]), ("height", height, size[1])):
        if side is not None and not 1 <= side <= whole:
            raise InvalidRequestError(f"first_pass_{axis} must be from 1 to the image's {axis} of {whole}, not {side}")
    if width or height:
        scale = width / size[0] if width else values["first_pass_height"] / size[1]
        return width or max(1, round(size[0] * scale)), height or max(1, round(size[1] * scale))

    architecture = manifest.architecture
    native_area, multiple = architecture.native_width * architecture.native_height, architecture.side_multiple
    if math.prod(size) <= _MAX_ONE_PASS_AREA * native_area:
        return None
    scale = math.sqrt(native_area / math.prod(size))
    width, height = (min(side, multiple * max(1, round(side * scale / multiple))) for side in size)
    return width, height


def _longest_schedule(scheduler: str, manifest: Manifest) -> int:
    return max_steps(scheduler, manifest) or _LONGEST_SCHEDULE
