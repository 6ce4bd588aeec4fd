"""From a request's fields to a pipeline and its inputs."""

import secrets
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, TypeGuard

from pydantic import BaseModel, ValidationError

from ...client.errors import PipelineNotFoundError
from ...client.fields import DEFAULT_NAME, Values, suggest_name
from ..errors import ApiError, invalid
from ..http.parsing import Fields
from .schema import IGNORED, INPUTS, Edit

_OPENAI_MODELS = ("dall-e", "gpt-image", "chatgpt-image")
OPENAI_SIZES = ((256, 256), (512, 512), (1024, 1024), (1536, 1024), (1024, 1536), (1792, 1024), (1024, 1792))
_PHOTO_NAMES = {"image": "init_image", "mask": "mask_image"}


@dataclass(frozen=True)
class Order:
    model: str | None
    # For each picture.
    inputs: list[Values]
    is_edit: bool
    # None if the caller didn't say, and the model's name doesn't either.
    response_format: str | None
    compression: int | None
    is_streamed: bool
    wants_progress: bool
    # By input, the field that it came in, where the two differ.
    sent_as: dict[str, str]
    warnings: list[str]

    def in_its_words(self, error: ApiError, details: dict[str, Any]) -> ApiError:
        """A pipeline's complaint about one of its inputs, in terms of the field that the caller sent."""
        name, message = error.body["error"]["param"], str(error)
        if name in ("width", "height"):
            return invalid(f"{message}. These sizes fit: {_list_sizes(details)}", self.sent_as.get(name, name))
        if name in self.sent_as:
            return invalid(message.replace(name, self.sent_as[name], 1), self.sent_as[name])
        return error


def read_order(fields: Fields, shape: type[BaseModel]) -> Order:
    photos = fields.get("image", fields.get("images"))
    notes = [f"the model takes one photo, so of {len(photos)} it used the first"] if _is_several(photos) else []
    given = {name: value for name, value in fields.items() if name not in IGNORED and not _is_unset(name, value)}
    request = _validate(_unwrap_photos(given) if shape is Edit else given, shape)
    values = {name: request[name] for name in INPUTS if request[name] is not None}
    sent_as = {}
    translated = {(name, field): request.get(field) for field, name in _PHOTO_NAMES.items()}
    if request["size"] != "auto":
        width, height = map(int, request["size"].split("x"))
        translated |= {("width", "size"): width, ("height", "size"): height}
    for (name, field), value in translated.items():
        if value is not None:
            if name in values:
                raise invalid(f"Send either {field} or {name}, not both", field)
            values[name], sent_as[name] = value, field
    if shape is Edit and "init_image" not in values:
        raise invalid("image is required: the photo to edit", "image")
    if "mask_image" in sent_as or ("init_image" in sent_as and "mask_image" not in values):
        values.setdefault("mask_format", "openai")
    usual_format = "url" if (request["model"] or "").startswith("dall-e") else None
    return Order(
        model=request["model"],
        inputs=_for_each_picture(values, request["n"]),
        is_edit=shape is Edit,
        response_format=request["response_format"] or usual_format,
        compression=request["output_compression"],
        is_streamed=request["stream"],
        wants_progress=request["progress"],
        sent_as=sent_as,
        warnings=notes,
    )


def choose_pipeline(model: str | None, served: Collection[str]) -> str:
    if model is not None and model in served:
        return model
    if served and (model is None or model.startswith(_OPENAI_MODELS)):
        return DEFAULT_NAME if DEFAULT_NAME in served else min(served)
    named = f" named {model[:80]!r}" if model else ""
    raise PipelineNotFoundError(f"The server has no model{named}; it has: {', '.join(served) or 'none'}")


def _is_unset(name: str, value: object) -> bool:
    """As for the Triton model. A form sends its numbers as text."""
    is_number = name in INPUTS and INPUTS[name].datatype != "BYTES"
    return value is None or (value == "" and name != "prompt") or (is_number and value in (-1, "-1"))


def _is_several(value: object) -> TypeGuard[list[Any]]:
    return isinstance(value, list) and len(value) > 1


def _unwrap_photos(fields: Fields) -> Fields:
    """In JSON, OpenAI's clients send `images: [{image_url}]` and `mask: {image_url}`."""
    if "images" in fields and "image" not in fields:
        fields["image"] = fields.pop("images")
    for name in fields.keys() & _PHOTO_NAMES.keys():
        if isinstance(fields[name], list):
            if not fields[name] or (name == "mask" and _is_several(fields[name])):
                raise invalid(f"The server takes one {name}, not {len(fields[name])}", name)
            # Open WebUI sends a chat's photos from the latest back. OpenAI lays a mask on the first, too.
            fields[name] = fields[name][0]
        if isinstance(fields[name], dict):
            if not fields[name].get("image_url"):
                raise invalid(f"{name} needs an image_url that is a data URL; the server keeps no files", name)
            fields[name] = fields[name]["image_url"]
    return fields


def _validate(fields: Fields, shape: type[BaseModel]) -> Fields:
    for name in fields.keys() - shape.model_fields.keys():
        hint = "; /docs lists them"
        if name in _PHOTO_NAMES:
            hint = "; send it to /v1/images/edits"
        elif meant := suggest_name(name, shape.model_fields):
            hint = f"; did you mean {meant}?"
        raise ApiError(400, "unknown_parameter", f"{name[:40]!r} is not a field here{hint}", name[:40])
    try:
        return dict(shape.model_validate(fields))
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
    name = str(problem["loc"][0])
    if problem["type"] == "missing":
        raise invalid(f"{name} is required", name)
    if _is_several(fields[name]):
        raise invalid(f"{name} was sent {len(fields[name])} times, and the server takes one", name)
    if name == "size":
        raise invalid("size must be auto or WIDTHxHEIGHT, such as 512x512", name)
    raise invalid(f"{name}: {problem['msg']}", name)


def _for_each_picture(values: Values, count: int) -> list[Values]:
    # Chosen here, so that a picture is the same on whichever replica draws it.
    seed = values.get("seed", secrets.randbelow(2**53 - count))
    pictures = [{**values, "seed": seed + number} for number in range(count)]
    if count > 1 and "job_id" in values:
        for number, picture in enumerate(pictures, 1):
            picture["job_id"] += f"-{number}"
    return pictures


def _list_sizes(details: dict[str, Any]) -> str:
    sizes = sorted({tuple(details["native_size"]), tuple(details["max_size"]), *OPENAI_SIZES})
    listed = ", ".join(["auto", *("{}x{}".format(*size) for size in sizes)])
    return "{}, and any with no more pixels than {}x{}".format(listed, *details["max_size"])
