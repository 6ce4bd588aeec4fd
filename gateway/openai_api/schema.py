"""What a request may hold: OpenAI's fields, and the pipeline's own inputs."""

from typing import Any, Literal

import pydantic
from pydantic import BaseModel, ConfigDict
from pydantic import Field as Described

from ...client.fields import FIELDS, Field
from ..http.parsing import MAX_PICTURES

SIZE_PATTERN = r"^(auto|[0-9]{1,6}x[0-9]{1,6})$"
# Clients send these by habit, and Stable Diffusion has nothing like them. LiteLLM sends `extra_headers` by mistake.
IGNORED = (
    "complexity",
    "extra_headers",
    "input_fidelity",
    "moderation",
    "partial_images",
    "quality",
    "safety_identifier",
    "store",
    "style",
    "user",
)
INPUTS = {name: field for name, field in FIELDS.items() if name != "output_encoding"}


class _OpenAiFields(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    prompt: str
    model: str | None = Described(None, max_length=200, description="A pipeline. OpenAI's names mean the default one.")
    n: int = Described(1, ge=1, le=MAX_PICTURES, description="How many pictures, with seeds `seed`, `seed + 1`...")
    size: str = Described("auto", pattern=SIZE_PATTERN, description="WIDTHxHEIGHT. `auto` is the photo's, or native.")
    response_format: Literal["b64_json", "url"] | None = Described(None, description="Unset: both, or dall-e's url.")
    output_compression: int | None = Described(None, ge=0, le=100, description="The quality of a JPEG or WebP.")
    background: Literal["auto", "opaque"] = Described("auto", description="Pictures are never transparent.")
    stream: bool = Described(False, description="Answer with server-sent events.")
    progress: bool = Described(False, description="Add progress events to the stream.")


def _declare(field: Field) -> tuple[Any, Any]:
    kind: Any = {"text": str, "image": bytes, "integer": int, "number": float}[field.kind]
    limits: dict[str, Any] = dict(zip(("ge", "le"), field.bounds, strict=True)) if field.bounds else {}
    if field.choices:
        kind = Literal[field.choices]
    elif field.kind == "text":
        limits["max_length"] = field.max_characters
    if field.name == "prompt":
        return kind, Described(description=field.help, **limits)
    return kind | None, Described(None, description=field.help, **limits)


_OWN_FIELDS: dict[str, Any] = {name: _declare(field) for name, field in INPUTS.items()}
Generation = pydantic.create_model("Generation", __base__=_OpenAiFields, **_OWN_FIELDS)
Edit = pydantic.create_model(
    "Edit",
    __base__=Generation,
    image=(bytes | None, Described(None, description="The photo. Required, unless it is sent as `init_image`.")),
    mask=(bytes | None, Described(None, description="Its holes are repainted, or with none, its white.")),
)


class Picture(BaseModel):
    b64_json: str | None = None
    url: str | None = None
    info: dict[str, Any] = Described(description="The seed and every other setting used, warnings and timings.")


class Pictures(BaseModel):
    created: int
    model: str
    size: str
    output_format: str
    background: Literal["opaque"]
    data: list[Picture]


class Model(BaseModel):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    details: dict[str, Any] = Described(description="Its source, sizes and defaults.")


class Models(BaseModel):
    object: Literal["list"]
    data: list[Model]


class Problem(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class Failure(BaseModel):
    error: Problem


def describe_body(shape: type[BaseModel]) -> dict[str, Any]:
    """For the OpenAPI page. FastAPI doesn't read the body, since it would hold all of it before any check."""
    example = {"prompt": "a red circle on a blue background"}
    content = {
        "application/json": {"schema": shape.model_json_schema(), "example": example},
        "multipart/form-data": {"schema": _as_form(shape.model_json_schema())},
    }
    order = reversed if shape is Edit else iter
    return {"requestBody": {"required": True, "content": dict(order(content.items()))}}


def _as_form(schema: dict[str, Any]) -> dict[str, Any]:
    """A form has no null. Without the empty examples, the OpenAPI page would fill each field with a made-up value."""
    for field in schema["properties"].values():
        field |= field.pop("anyOf", [{}])[0]
        if field.get("default", 0) is None:
            del field["default"]
            field["example"] = ""
    return schema
