"""A request's inputs, declared once. The tensors, their checks, the flags and the reference derive from this."""

import difflib
import os
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, TypedDict, get_type_hints

from PIL import Image

from .errors import InvalidRequestError, without_row

NAME_PATTERN = re.compile(r"[a-z0-9-]{1,64}")
DEFAULT_NAME = "sd"
MAX_ROWS = 8
DEFAULT_PRIORITY = 5
DEFAULT_MAX_WAIT = 60
MAX_PROMPT_CHARACTERS = 10_000
# Of `extra`, and of what a hook adds to `info`. An object that holds only numbers and text is one level deep.
MAX_JSON_DEPTH = 32
# A phone's 200 megapixel JPEG is 30 to 50 MB.
MAX_IMAGE_BYTES = 60 * 2**20
MAX_IMAGE_PIXELS = 100_000_000
# For JPEG and HEIF as phones save them, which can be decoded at a reduced size.
MAX_PHONE_IMAGE_PIXELS = 210_000_000
SCHEDULERS = (
    "default",
    "ddim",
    "pndm",
    "euler",
    "euler_a",
    "heun",
    "dpmpp_2m",
    "dpmpp_2m_karras",
    "dpmpp_2m_sde",
    "unipc",
    "lcm",
)
# The parameter of a pipeline's Triton config that describes it to clients, as JSON.
DESCRIPTION_PARAMETER = "sdtriton"
# A gateway sends each image of a caller's request as a Triton request of its own, with these two parameters.
# The group is the same for all of them, so that their input images are decoded only once.
GROUP_PARAMETER = "group"
# The milliseconds since the caller's request reached the gateway.
AGE_PARAMETER = "age_ms"
# With this, `<name>_jobs` answers with the device's seconds that the caller's failed and cancelled requests have used
# since it was last asked. An error has no `info` to carry them.
TAKE_USAGE_PARAMETER = "take_usage"

ImageSource = Image.Image | bytes | str | os.PathLike


@dataclass(frozen=True)
class Field:
    """One input of a request: its type, its help text, and the values that it allows."""

    kind: Literal["text", "image", "integer", "number"]
    help: str
    bounds: tuple[int, int] | None = None
    choices: tuple[str, ...] = ()
    max_characters: int = MAX_PROMPT_CHARACTERS
    name: str = ""

    @property
    def datatype(self) -> str:
        """Triton's name for its tensor's type."""
        return {"integer": "INT64", "number": "FP32"}.get(self.kind, "BYTES")

    @property
    def allowed(self) -> str:
        """The allowed values in words, to follow "must be" in an error."""
        if self.choices:
            return "one of " + ", ".join(self.choices)
        if self.bounds:
            return f"from {self.bounds[0]} to {self.bounds[1]}"
        if self.kind == "text":
            return f"UTF-8 text of at most {self.max_characters:,} characters"
        if self.kind == "image":
            return (
                f"an image of at most {MAX_IMAGE_BYTES >> 20} MB and {MAX_IMAGE_PIXELS // 10**6} megapixels, "
                f"or {MAX_PHONE_IMAGE_PIXELS // 10**6} for a phone's JPEG or HEIC"
            )
        return "within the pipeline's size limits"


class Settings(TypedDict, total=False):
    """The keywords of `generate`. `None` means not given."""

    negative_prompt: Annotated[str | None, Field("text", "What to steer away from.")]
    prompt_syntax: Annotated[
        str | None, Field("text", "`a1111` reads weights, BREAK and prompt editing.", choices=("plain", "a1111"))
    ]
    loras: Annotated[str | None, Field("text", "LoRAs to apply: `NAME[:SCALE]`, separated by commas.")]
    init_image: Annotated[ImageSource | None, Field("image", "A photo to start from (image-to-image).")]
    mask_image: Annotated[ImageSource | None, Field("image", "Where to repaint the photo: its white, or its holes.")]
    mask_format: Annotated[
        str | None,
        Field("text", "What is repainted, if the mask leaves that in doubt.", choices=("white", "alpha", "openai")),
    ]
    reference_image_2: Annotated[ImageSource | None, Field("image", "FLUX.2: a second photo for the edit to draw on.")]
    reference_image_3: Annotated[ImageSource | None, Field("image", "FLUX.2: a third photo.")]
    reference_image_4: Annotated[ImageSource | None, Field("image", "FLUX.2: a fourth photo.")]
    control_image: Annotated[
        ImageSource | None, Field("image", "What the ControlNet follows, such as edges or a pose.")
    ]
    control_scale: Annotated[float | None, Field("number", "How hard to follow the control image; 0 is off.", (0, 10))]
    width: Annotated[int | None, Field("integer", "The image's width in pixels.")]
    height: Annotated[int | None, Field("integer", "The image's height in pixels.")]
    resize_mode: Annotated[
        str | None, Field("text", "How a photo meets a size of another shape.", choices=("crop", "pad", "stretch"))
    ]
    restore_size: Annotated[int | None, Field("integer", "1 scales an edit back to its photo's size.", (0, 1))]
    hires: Annotated[int | None, Field("integer", "1 draws a large image small first, and refines it.", (0, 1))]
    hires_strength: Annotated[float | None, Field("number", "How far the second pass departs from the first.", (0, 1))]
    hires_steps: Annotated[int | None, Field("integer", "The steps that the second pass runs.", (1, 500))]
    hires_upscaler: Annotated[
        str | None, Field("text", "Whether pixels or latents are enlarged.", choices=("lanczos", "latent"))
    ]
    first_pass_width: Annotated[int | None, Field("integer", "With `hires`: the width that is drawn first.")]
    first_pass_height: Annotated[int | None, Field("integer", "With `hires`: the height that is drawn first.")]
    steps: Annotated[int | None, Field("integer", "Denoising steps; a photo runs steps x strength.", (1, 500))]
    guidance_scale: Annotated[float | None, Field("number", "How hard to follow the prompt; up to 1 is off.", (0, 100))]
    image_guidance_scale: Annotated[
        float | None, Field("number", "InstructPix2Pix: how hard to keep the photo.", (0, 100))
    ]
    strength: Annotated[float | None, Field("number", "How far to depart from the photo; 0 returns it.", (0, 1))]
    seed: Annotated[int | None, Field("integer", "The same seed makes the same image.", (0, 2**63 - 1))]
    scheduler: Annotated[str | None, Field("text", "The sampling method.", choices=SCHEDULERS)]
    guidance_cutoff: Annotated[
        float | None, Field("number", "Approximate: the share of steps with CFG; 1 is off.", (0, 1))
    ]
    cache_interval: Annotated[int | None, Field("integer", "Approximate: run all the model every N steps.", (1, 500))]
    output_format: Annotated[str | None, Field("text", "The image's file format.", choices=("png", "jpeg", "webp"))]
    output_encoding: Annotated[str | None, Field("text", "How the file travels.", choices=("base64", "binary"))]
    previews: Annotated[int | None, Field("integer", "The most previews to stream, spread over the steps.", (0, 100))]
    extra: Annotated[
        dict[str, Any] | str | None, Field("text", "A JSON object for the pipeline's hooks.", max_characters=100_000)
    ]
    job_id: Annotated[str | None, Field("text", "An id for progress and cancelling.", max_characters=200)]
    deadline: Annotated[float | None, Field("number", "Seconds after which the image is useless.", (0, 10**7))]
    priority: Annotated[int | None, Field("integer", "1 is the most urgent; the default is 5.", (1, 9))]


FIELDS: dict[str, Field] = {
    "prompt": Field("text", "What to draw. Required unless there is a default; may be empty.", name="prompt"),
    **{
        name: replace(hint.__metadata__[0], name=name)
        for name, hint in get_type_hints(Settings, include_extras=True).items()
    },
}
# The photos that an edit may have besides `init_image`, which is its first.
REFERENCE_IMAGES = ("reference_image_2", "reference_image_3", "reference_image_4")
# The inputs that have an effect only with `hires`.
HIRES_INPUTS = ("hires_strength", "hires_steps", "hires_upscaler", "first_pass_width", "first_pass_height")
JOB_ACTIONS = Field("text", "What `<name>_jobs` does.", choices=("progress", "cancel", "load", "loras"), name="action")

# A row's inputs as Python values, by name. Those that are not given are left out.
Values = dict[str, Any]

# What diffusers and AUTOMATIC1111 call our inputs.
_OTHER_NAMES = {
    "num_inference_steps": "steps",
    "cfg_scale": "guidance_scale",
    "denoising_strength": "strength",
    "sampler": "scheduler",
    "sampler_name": "scheduler",
    "enable_hr": "hires",
    "hr_second_pass_steps": "hires_steps",
    "hr_upscaler": "hires_upscaler",
    "controlnet_conditioning_scale": "control_scale",
    "num_images_per_prompt": "n",
}


def input_at_fault(error: InvalidRequestError) -> str | None:
    """Returns the input that an error is about. By convention, such an error's message starts with the input's name."""
    subject = without_row(error).partition(" ")[0]
    return subject if subject in FIELDS else None


def suggest_name(unknown: str, known: Collection[str]) -> str | None:
    """Returns the known name that a misspelt one, or another tool's, probably stands for."""
    if _OTHER_NAMES.get(unknown) in known:
        return _OTHER_NAMES[unknown]
    return next(iter(difflib.get_close_matches(unknown[:40], known, 1)), None)


def unknown_input_error(name: str) -> InvalidRequestError:
    if meant := suggest_name(name, FIELDS):
        return InvalidRequestError(f"{name[:40]} is not an input; did you mean {meant}?")
    return InvalidRequestError(f"{name[:40]} is not an input; the inputs are {', '.join(FIELDS)}")
