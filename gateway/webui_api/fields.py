"""Declares and checks the fields of `txt2img` and `img2img`, as far as that needs no pipeline."""

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ...client.fields import FIELDS, MAX_PROMPT_CHARACTERS, suggest_name
from ..errors import bad_request
from ..http.parsing import MAX_IMAGES, Fields
from . import unsupported
from .errors import unknown_name_error

Schema = TypeVar("Schema", bound=BaseModel)
Prompt = Annotated[str, Field(max_length=MAX_PROMPT_CHARACTERS)]
Name = Annotated[str, Field(max_length=200)]
# Only a bound for the arithmetic. Each pipeline has a much lower limit of its own.
Pixels = Annotated[int, Field(ge=0, le=100_000)]
Side = Annotated[int, Field(ge=1, le=100_000)]
Steps = Annotated[int, Field(ge=0, le=500)]
Guidance = Annotated[float, Field(ge=0, le=100)]
Blur = Annotated[int, Field(ge=0, le=256)]

# They have no effect on a picture, or only together with a field that is refused. SillyTavern adds the last two, and
# its `auth` has the key in clear.
_IGNORED_FIELDS = {
    *("subseed", "seed_enable_extras", "s_tmin", "s_tmax", "refiner_switch_at", "script_args"),
    *("do_not_save_samples", "do_not_save_grid", "comments", "force_task_id"),
    *("url", "auth"),
}
# The pipeline's own inputs that a body may have too. The pipeline checks their ranges.
OWN_INPUTS = ("priority", "deadline", "guidance_cutoff", "cache_interval", "extra")


class Request(BaseModel):
    """What both routes take. None leaves a field to the pipeline's default."""

    model_config = ConfigDict(allow_inf_nan=False)

    prompt: Prompt = ""
    negative_prompt: Prompt = ""
    # Each further picture adds one to it.
    seed: int = Field(-1, ge=-1, le=2**63 - MAX_IMAGES)
    sampler_name: Name | None = None
    sampler_index: Name | None = None
    scheduler: Name = "Automatic"
    eta: float | None = None
    batch_size: int = Field(1, ge=1)
    n_iter: int = Field(1, ge=1)
    steps: Steps | None = None
    cfg_scale: Guidance | None = None
    width: Side | None = None
    height: Side | None = None
    denoising_strength: float = Field(0.75, ge=0, le=1)
    clip_skip: int | None = None
    override_settings: dict[str, Any] = {}
    override_settings_restore_afterwards: bool = True
    alwayson_scripts: dict[str, Any] = Field({}, exclude=True)
    send_images: bool = True
    save_images: bool = False

    priority: int | None = None
    deadline: float | None = None
    guidance_cutoff: float | None = None
    cache_interval: int | None = None
    extra: dict[str, Any] | None = None

    @property
    def count(self) -> int:
        return self.batch_size * self.n_iter


class Txt2Img(Request):
    """With `enable_hr`, `width` and `height` are those of the first pass."""

    enable_hr: bool | None = None
    hr_scale: float = Field(2, ge=0, le=100)
    hr_resize_x: Pixels = 0
    hr_resize_y: Pixels = 0
    hr_upscaler: Name = "Latent"
    hr_second_pass_steps: Steps = 0


class Img2Img(Request):
    """The images are bytes, since the client's encoder would take text for a path on this machine."""

    init_images: list[Annotated[bytes, Field(min_length=1)]] = Field(exclude=True)
    include_init_images: bool = False
    resize_mode: int = Field(0, ge=0, le=3)
    image_cfg_scale: Guidance | None = None
    mask: bytes | None = Field(None, exclude=True)
    mask_blur: Blur | None = None
    mask_blur_x: Blur = 4
    mask_blur_y: Blur = 4
    inpainting_mask_invert: bool = False
    inpainting_fill: int = Field(0, ge=0, le=3)
    inpaint_full_res: bool = True
    inpaint_full_res_padding: Pixels = 0


def validate(fields: Fields, schema: type[Schema]) -> Schema:
    """Raises for the first wrong field, and never quotes its value. Null and empty text stand for the default."""
    try:
        return schema.model_validate({name: value for name, value in fields.items() if value not in (None, "")})
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
    name = str(problem["loc"][0])
    raise bad_request(f"{name}: {problem['msg']}", name)


def parse_request(fields: Fields, schema: type[Request]) -> Request:
    """Checks a body against Txt2Img or Img2Img."""
    _reject_unknown(fields, schema)
    unsupported.reject_unsupported(fields, unsupported.FIELDS)
    request = validate({name: fields.get(name) for name in schema.model_fields}, schema)
    unsupported.reject_scripts(request.alwayson_scripts)
    if request.count > MAX_IMAGES:
        raise bad_request(f"batch_size x n_iter must be at most {MAX_IMAGES}", "batch_size")
    if "<hypernet:" in request.prompt:
        raise bad_request("prompt has a <hypernet:...> tag, and this server has no hypernetworks", "prompt")
    if isinstance(request, Txt2Img) and request.enable_hr:
        _reject_another_second_pass(fields)
    if isinstance(request, Img2Img) and len(request.init_images) != 1:
        message = f"init_images must have one photo, not {len(request.init_images)}; send a request for each"
        raise bad_request(message, "init_images")
    return request


def _reject_unknown(fields: Fields, schema: type[Request]) -> None:
    """WebUI passes over a field that it doesn't know, but here it may be a feature of a later WebUI, or a typo."""
    known = {*schema.model_fields, *unsupported.FIELDS, *unsupported.SECOND_PASS_FIELDS, *_IGNORED_FIELDS}
    # Some clients send one body to both routes. Only these fields of the other route would ask for something.
    known |= {*Txt2Img.model_fields, *Img2Img.model_fields} - {"enable_hr", "init_images", "mask"}
    for name, value in fields.items():
        # For an input such as `guidance_scale`, 0 is a real value.
        if name in known or value is None or (unsupported.is_empty(value) and name not in FIELDS):
            continue
        hint = "leave it out"
        if suggestion := suggest_name(name, schema.model_fields):
            hint = f"did you mean {suggestion}?"
        raise unknown_name_error(name, f"is not a field that this server takes on this route; {hint}")


def _reject_another_second_pass(fields: Fields) -> None:
    """The second pass has the first one's settings, so naming those again asks for nothing."""
    differing = {
        name: fields.get(name)
        for name in unsupported.SECOND_PASS_FIELDS
        if fields.get(name) != fields.get(name.removeprefix("hr_"))
    }
    unsupported.reject_unsupported(differing, unsupported.SECOND_PASS_FIELDS)
