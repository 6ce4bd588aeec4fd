"""The schemas of the API's requests and responses. The names of these classes show in /openapi.json."""

from typing import Any, Literal

from fastapi import Depends
from fastapi.security import HTTPBearer
from pydantic import BaseModel, ConfigDict, Field, create_model

from ..http.parsing import MAX_IMAGES
from ..inputs import PYDANTIC_FIELDS
from ..pictures import FORMATS

_SIZE_PATTERN = r"^(auto|[0-9]{1,6}x[0-9]{1,6})$"
# Clients send these by habit, and Stable Diffusion has nothing like them. LiteLLM sends `extra_headers` by mistake.
IGNORED_FIELDS = (
    "complexity",
    "extra_headers",
    "input_fidelity",
    "moderation",
    "quality",
    "safety_identifier",
    "store",
    "style",
    "user",
)


class _OpenAiFields(BaseModel):
    """The fields that both routes take from OpenAI's API, and two of our own."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    model: str | None = Field(None, max_length=200, description="A pipeline. OpenAI's names mean the default one.")
    n: int = Field(1, ge=1, le=MAX_IMAGES, description="How many images, with seeds `seed`, `seed + 1`...")
    size: str = Field("auto", pattern=_SIZE_PATTERN, description="WIDTHxHEIGHT. `auto` is the photo's, or native.")
    response_format: Literal["b64_json", "url"] | None = Field(None, description="Unset: both, or dall-e's url.")
    output_compression: int | None = Field(None, ge=0, le=100, description="The quality of a JPEG or WebP.")
    background: Literal["auto", "opaque"] = Field("auto", description="Only a hook makes an image transparent.")
    stream: bool = Field(False, description="Answer with server-sent events.")
    partial_images: int = Field(0, ge=0, le=3, description="How many previews to add to the stream, for each image.")
    embed_settings: bool = Field(False, description="Store the prompt and the settings in a PNG.")
    progress: bool = Field(False, description="Add progress events to the stream.")


# A request may set the pipeline's own inputs too, beside OpenAI's fields.
Generation = create_model("Generation", __base__=_OpenAiFields, **PYDANTIC_FIELDS)
Edit = create_model(
    "Edit",
    __base__=Generation,
    image=(
        bytes | None,
        Field(None, description="The photo, or for FLUX.2 up to four. Required, unless it is sent as `init_image`."),
    ),
    mask=(bytes | None, Field(None, description="Its holes are repainted, or with none, its white.")),
)


class Picture(BaseModel):
    """One generated image, as base64, as a link, or as both."""

    b64_json: str | None = None
    url: str | None = None
    info: dict[str, Any] = Field(description="The seed and every other setting used, warnings and timings.")


class Pictures(BaseModel):
    """The response to a request for images."""

    created: int
    model: str
    size: str
    output_format: str
    background: Literal["opaque"]
    data: list[Picture]


class Model(BaseModel):
    """A pipeline that is being served."""

    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    version: int | None = Field(description="Which export of the pipeline is being served.")
    details: dict[str, Any] = Field(description="Its source, sizes and defaults.")


class Models(BaseModel):
    """The list of the pipelines that are being served."""

    object: Literal["list"]
    data: list[Model]


class Lora(BaseModel):
    """A LoRA that a request may name in `loras`."""

    id: str


class Loras(BaseModel):
    """The list of a pipeline's LoRAs."""

    object: Literal["list"]
    data: list[Lora]


class Job(BaseModel):
    """A stored job. Times are in seconds since 1970."""

    job_id: str
    state: str
    model: str
    n: int
    request_id: str
    created_at: int
    ended_at: int | None
    expires_at: int


class Jobs(BaseModel):
    """A page of the key's stored jobs, the newest first."""

    object: Literal["list"]
    data: list[Job]
    has_more: bool
    last_id: str | None = Field(description="Send it as `after` to get the next page.")


class Problem(BaseModel):
    """What went wrong. `param` names the field that is at fault, if one is."""

    message: str
    type: str
    param: str | None
    code: str
    request_id: str = Field(description="Also in `X-Request-Id`, and in the server's log.")


class Failure(BaseModel):
    """The body of every error response."""

    error: Problem


# These describe the routes' responses on the OpenAPI page.
ERROR_RESPONSES: dict[int | str, Any] = {
    "4XX": {"model": Failure, "description": "A wrong request; or with 429, a full server. See `Retry-After`."},
    "5XX": {"model": Failure, "description": "With 503, the server is starting or stopping. See `Retry-After`."},
}
PICTURE_CONTENT: dict[str, Any] = {f"image/{each}": {} for each in FORMATS}
IMAGE_RESPONSES: dict[int | str, Any] = {
    200: {
        "model": Pictures,
        "content": {"text/event-stream": {}, **PICTURE_CONTENT},
        "description": "The images, or their events. With `Accept: image/*`, one image's bytes.",
    },
    202: {"model": Job, "description": "A stored job that has not ended. `Location` leads to it."},
}
ASYNC_HEADERS = {
    "parameters": [
        {"name": name, "in": "header", "schema": {"type": "string"}, "description": description}
        for name, description in (
            ("Prefer", "With `respond-async`, the job is stored, and its result is collected later."),
            ("Idempotency-Key", "With `respond-async`, a repeat that has the same key is the same job."),
        )
    ]
}
# AccessMiddleware checks the key. This only makes the OpenAPI page ask for it.
ASKS_FOR_KEY = [Depends(HTTPBearer(auto_error=False))]


def describe_body(schema: type[BaseModel]) -> dict[str, Any]:
    """Returns the OpenAPI description of a route's body.

    FastAPI can't infer it: the routes read their own bodies, since FastAPI would hold all of one before any check.
    """
    example = {"prompt": "a red circle on a blue background"}
    content = {
        "application/json": {"schema": schema.model_json_schema(), "example": example},
        "multipart/form-data": {"schema": _as_form(schema.model_json_schema())},
    }
    if schema is not Generation:
        # The OpenAPI page starts with the first content type, and only a form lets the user pick a file.
        content = dict(reversed(content.items()))
    return {"requestBody": {"required": True, "content": content}}


def _as_form(schema: dict[str, Any]) -> dict[str, Any]:
    """Adapts a JSON schema to a form, which has no null and no object."""
    for field in schema["properties"].values():
        while "anyOf" in field:
            field |= field.pop("anyOf")[0]
        if field.get("default", 0) is None:
            del field["default"]
            # Otherwise the OpenAPI page would fill the field with a made-up value.
            field["example"] = ""
    return schema
