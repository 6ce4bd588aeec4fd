"""A request's inputs, declared once. The tensors, their checks, the flags and the reference derive from this."""

import os
import re
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, TypedDict, get_type_hints

from PIL import Image

NAME_PATTERN = re.compile(r"[a-z0-9-]{1,64}")
DEFAULT_NAME = "sd"
MAX_ROWS = 8
DEFAULT_PRIORITY = 5
DEFAULT_MAX_WAIT = 60
MAX_PROMPT_CHARACTERS = 10_000
MAX_PHOTO_BYTES = 32 * 2**20
MAX_PHOTO_PIXELS = 100_000_000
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

Photo = Image.Image | bytes | str | os.PathLike


@dataclass(frozen=True)
class Field:
    kind: Literal["text", "photo", "integer", "number"]
    help: str
    bounds: tuple[int, int] | None = None
    choices: tuple[str, ...] = ()
    max_characters: int = MAX_PROMPT_CHARACTERS
    name: str = ""

    @property
    def datatype(self) -> str:
        return {"integer": "INT64", "number": "FP32"}.get(self.kind, "BYTES")

    @property
    def allowed(self) -> str:
        if self.choices:
            return "one of " + ", ".join(self.choices)
        if self.bounds:
            return f"from {self.bounds[0]} to {self.bounds[1]}"
        if self.kind == "text":
            return f"UTF-8 text of at most {self.max_characters:,} characters"
        if self.kind == "photo":
            return f"an image of at most {MAX_PHOTO_BYTES >> 20} MB and {MAX_PHOTO_PIXELS // 10**6} megapixels"
        return "within the pipeline's size limits"


class Settings(TypedDict, total=False):
    """The keywords of `generate`. `None` means not given."""

    negative_prompt: Annotated[str | None, Field("text", "What to steer away from.")]
    prompt_syntax: Annotated[str | None, Field("text", "`a1111` reads weights and BREAK.", choices=("plain", "a1111"))]
    init_image: Annotated[Photo | None, Field("photo", "A photo to start from (image-to-image).")]
    mask_image: Annotated[Photo | None, Field("photo", "Where to repaint the photo: white is repainted.")]
    mask_format: Annotated[
        str | None, Field("text", "With `alpha`, what is transparent is repainted.", choices=("white", "alpha"))
    ]
    control_image: Annotated[Photo | None, Field("photo", "What the ControlNet follows, such as edges or a pose.")]
    control_scale: Annotated[float | None, Field("number", "How hard to follow the control image; 0 is off.", (0, 10))]
    width: Annotated[int | None, Field("integer", "The picture's width in pixels.")]
    height: Annotated[int | None, Field("integer", "The picture's height in pixels.")]
    steps: Annotated[int | None, Field("integer", "Denoising steps; a photo runs steps x strength.", (1, 500))]
    guidance_scale: Annotated[float | None, Field("number", "How hard to follow the prompt; up to 1 is off.", (0, 100))]
    image_guidance_scale: Annotated[
        float | None, Field("number", "InstructPix2Pix: how hard to keep the photo.", (0, 100))
    ]
    strength: Annotated[float | None, Field("number", "How far to depart from the photo; 0 returns it.", (0, 1))]
    seed: Annotated[int | None, Field("integer", "The same seed makes the same picture.", (0, 2**63 - 1))]
    scheduler: Annotated[str | None, Field("text", "The sampling method.", choices=SCHEDULERS)]
    guidance_cutoff: Annotated[float | None, Field("number", "Shortcut: the share of steps guided; 1 is off.", (0, 1))]
    cache_interval: Annotated[int | None, Field("integer", "Shortcut: a whole UNet call in N; 1 is off.", (1, 500))]
    output_format: Annotated[str | None, Field("text", "The picture's file format.", choices=("png", "jpeg", "webp"))]
    output_encoding: Annotated[str | None, Field("text", "How the file travels.", choices=("base64", "binary"))]
    job_id: Annotated[str | None, Field("text", "A handle for progress and cancelling.", max_characters=200)]
    deadline: Annotated[float | None, Field("number", "Seconds after which the picture is useless.", (0, 10**7))]
    priority: Annotated[int | None, Field("integer", "1 is the most urgent; the default is 5.", (1, 9))]


FIELDS: dict[str, Field] = {
    "prompt": Field("text", "What to draw. Required; may be empty.", name="prompt"),
    **{
        name: replace(hint.__metadata__[0], name=name)
        for name, hint in get_type_hints(Settings, include_extras=True).items()
    },
}
JOB_ACTIONS = Field("text", "What `<name>_jobs` does.", choices=("progress", "cancel", "load"), name="action")

Values = dict[str, Any]
