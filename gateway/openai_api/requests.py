"""Validates the fields of a request to OpenAI's API, and translates them into a pipeline's inputs."""

import secrets
from collections.abc import Collection
from dataclasses import dataclass, replace

from pydantic import BaseModel

from ...client.errors import PipelineNotFoundError
from ...client.fields import DEFAULT_NAME, REFERENCE_IMAGES, Values, suggest_name
from ...client.schemas import PipelineDescription
from ..errors import ApiError, bad_request
from ..http.parsing import Fields
from ..inputs import PIPELINE_INPUTS, is_several, is_unset, validate
from ..pictures import FORMATS, Accept
from .schema import IGNORED_FIELDS, Edit

_OPENAI_MODEL_PREFIXES = ("dall-e", "gpt-image", "chatgpt-image")
OPENAI_SIZES = ((256, 256), (512, 512), (1024, 1024), (1536, 1024), (1024, 1536), (1792, 1024), (1024, 1792))
# OpenAI's fields for input images, and the pipeline's inputs that they stand for.
_IMAGE_FIELDS = {"image": "init_image", "mask": "mask_image"}


@dataclass(frozen=True)
class ImageRequest:
    """A validated request to `/v1/images/generations` or `/v1/images/edits`."""

    model: str | None
    # As the caller gave it. Each image's own has a suffix, if there are several.
    job_id: str | None
    # The pipeline's inputs, for each image to generate.
    inputs: list[Values]
    is_edit: bool
    # None if the caller didn't choose one, and named no OpenAI model that has a default.
    response_format: str | None
    compression: int | None
    # Whether the response is the image's file, as the Accept header may ask.
    wants_bytes: bool
    is_streamed: bool
    wants_progress: bool
    # For each input that came in one of OpenAI's fields, the name of that field, such as {"width": "size"}.
    sent_as: dict[str, str]
    # The photos of `image` after the first, as they were sent.
    further_photos: list[object]
    warnings: tuple[str, ...] = ()
    embeds_settings: bool = False

    def for_pipeline(self, description: PipelineDescription) -> "ImageRequest":
        """Returns the request as this pipeline can take it."""
        request = self._with_references(description)
        # A replica of the last release would reject the input.
        if "inputs" not in description:
            return request.without_previews()
        return request

    def without_previews(self) -> "ImageRequest":
        inputs = [{name: value for name, value in values.items() if name != "previews"} for values in self.inputs]
        return replace(self, inputs=inputs)

    def _with_references(self, description: PipelineDescription) -> "ImageRequest":
        """Returns the request with its further photos as reference images, if the pipeline takes those."""
        count = 1 + len(self.further_photos)
        if count == 1:
            return self
        if REFERENCE_IMAGES[0] not in description.get("inputs", ()):
            # Open WebUI sends all of a chat's photos, with the latest first.
            return replace(self, warnings=(f"the model takes one photo, so of {count} it used the first",))
        if count > 1 + len(REFERENCE_IMAGES):
            raise bad_request(f"image may be at most {1 + len(REFERENCE_IMAGES)} photos, not {count}", "image")
        references = {}
        for name, photo in zip(REFERENCE_IMAGES, self.further_photos, strict=False):
            if name in self.inputs[0]:
                raise bad_request(f"Send either several of image or {name}, not both", "image")
            references[name] = validate({"image": _unwrap_photo("image", photo)}, Edit)["image"]
        inputs = [values | references for values in self.inputs]
        return replace(self, inputs=inputs, sent_as=self.sent_as | dict.fromkeys(references, "image"))

    def translate_error(self, error: ApiError, description: PipelineDescription) -> ApiError:
        """Rewrites a pipeline's error about one of its inputs, so that it names the field that the caller sent."""
        name, message = error.param, str(error)
        if name in ("width", "height"):
            return bad_request(f"{message}. These sizes fit: {_list_sizes(description)}", self.sent_as.get(name, name))
        if name in self.sent_as:
            return bad_request(message.replace(name, self.sent_as[name], 1), self.sent_as[name])
        return error


def parse_image_request(fields: Fields, schema: type[BaseModel], accept: Accept) -> ImageRequest:
    """Checks a body's fields against `schema`, which is Generation or Edit. It raises ApiError for a wrong one."""
    is_edit = schema is Edit
    photos = fields.get("image", fields.get("images"))
    given = {name: value for name, value in fields.items() if name not in IGNORED_FIELDS and not is_unset(name, value)}
    if is_edit:
        _unwrap_input_images(given)
    if unknown := given.keys() - schema.model_fields.keys():
        raise _unknown_field_error(unknown.pop(), schema)
    valid = validate(given, schema)
    wants_bytes = _wants_bytes(valid, accept)
    if wants_bytes and not valid["output_format"]:
        valid["output_format"] = accept.preferred_format
    values, sent_as = _as_pipeline_inputs(valid)
    if is_edit and "init_image" not in values:
        raise bad_request("image is required: the photo to edit", "image")
    request = ImageRequest(
        model=valid["model"],
        job_id=valid["job_id"],
        inputs=inputs_for_each_image(values, valid["n"]),
        is_edit=is_edit,
        response_format=valid["response_format"] or _default_response_format(valid["model"]),
        compression=valid["output_compression"],
        wants_bytes=wants_bytes,
        is_streamed=valid["stream"],
        wants_progress=valid["progress"],
        sent_as=sent_as,
        further_photos=photos[1:] if is_several(photos) else [],
        embeds_settings=valid["embed_settings"],
    )
    return request if request.is_streamed else request.without_previews()


def choose_pipeline(model: str | None, served: Collection[str]) -> str:
    """Returns the pipeline that a request's `model` stands for. No model, or one of OpenAI's, means the default one."""
    if model is not None and model in served:
        return model
    if served and (model is None or model.startswith(_OPENAI_MODEL_PREFIXES)):
        return DEFAULT_NAME if DEFAULT_NAME in served else min(served)
    named = f" named {model[:80]!r}" if model else ""
    raise PipelineNotFoundError(f"The server has no model{named}; it has: {', '.join(served) or 'none'}")


def _wants_bytes(fields: Fields, accept: Accept) -> bool:
    """Returns whether to answer with the image's file. Where that can't be done, it raises unless JSON will do."""
    if not accept.prefers_picture:
        return False
    formats = [fields["output_format"]] if fields["output_format"] else FORMATS
    if fields["n"] > 1:
        error = bad_request("n must be 1 when Accept asks for an image's bytes; accept JSON to get several", "n")
    elif fields["stream"]:
        error = bad_request("stream can't be set when Accept asks for an image's bytes; leave one out", "stream")
    elif not any(map(accept.allows_format, formats)):
        types = " or ".join(f"image/{each}" for each in formats)
        error = ApiError(406, "not_acceptable", f"The image would be {types}, which Accept rules out", "output_format")
    else:
        return True
    if accept.allows_json:
        return False
    raise error


def _unwrap_input_images(fields: Fields) -> None:
    """Reduces `image` and `mask` to one value each. OpenAI's JSON has `images: [{image_url}]`, `mask: {image_url}`."""
    if "images" in fields and "image" not in fields:
        fields["image"] = fields.pop("images")
    for name in fields.keys() & _IMAGE_FIELDS.keys():
        if isinstance(fields[name], list):
            if not fields[name] or (name == "mask" and is_several(fields[name])):
                raise bad_request(f"The server takes one {name}, not {len(fields[name])}", name)
            # OpenAI applies a mask to the first, too.
            fields[name] = fields[name][0]
        fields[name] = _unwrap_photo(name, fields[name])


def _unwrap_photo(name: str, photo: object) -> object:
    if not isinstance(photo, dict):
        return photo
    if not photo.get("image_url"):
        raise bad_request(f"{name} needs an image_url that is a data URL; the server keeps no files", name)
    return photo["image_url"]


def _unknown_field_error(name: str, schema: type[BaseModel]) -> ApiError:
    if name in _IMAGE_FIELDS:
        hint = "send it to /v1/images/edits"
    elif suggestion := suggest_name(name, schema.model_fields):
        hint = f"did you mean {suggestion}?"
    else:
        hint = "/docs lists them"
    return ApiError(400, "unknown_parameter", f"{name[:40]!r} is not a field here; {hint}", name[:40])


def _as_pipeline_inputs(fields: Fields) -> tuple[Values, dict[str, str]]:
    """Returns the pipeline's inputs, with OpenAI's own fields translated, and their `sent_as`."""
    values = {name: fields[name] for name in PIPELINE_INPUTS if fields[name] is not None}
    sent_as = {}

    def translate(field: str, name: str, value: object) -> None:
        if name in values:
            raise bad_request(f"Send either {field} or {name}, not both", field)
        values[name] = value
        sent_as[name] = field

    for field, name in _IMAGE_FIELDS.items():
        if fields.get(field) is not None:
            translate(field, name, fields[field])
    if fields["partial_images"]:
        translate("partial_images", "previews", fields["partial_images"])
    if fields["size"] != "auto":
        width, height = fields["size"].split("x")
        translate("size", "width", int(width))
        translate("size", "height", int(height))
    # At OpenAI, the transparent parts of `mask` are repainted, or if there is no mask, those of `image`.
    if "mask_image" in sent_as or ("init_image" in sent_as and "mask_image" not in values):
        values.setdefault("mask_format", "openai")
    return values, sent_as


def _default_response_format(model: str | None) -> str | None:
    """Returns "url" for the DALL-E models, whose callers expect a link unless they ask otherwise."""
    if model and model.startswith("dall-e"):
        return "url"
    return None


def inputs_for_each_image(values: Values, count: int) -> list[Values]:
    """Returns `count` copies of the inputs, each with a seed and a `job_id` of its own."""
    # The seed is chosen here, so that an image is the same on whichever replica generates it.
    seed = values.get("seed", secrets.randbelow(2**53 - count))
    copies = [{**values, "seed": seed + index} for index in range(count)]
    if "job_id" in values:
        for copy, job_id in zip(copies, job_ids_for_each_image(values["job_id"], count), strict=True):
            copy["job_id"] = job_id
    return copies


def job_ids_for_each_image(job_id: str, count: int) -> list[str]:
    if count == 1:
        return [job_id]
    return [f"{job_id}-{number}" for number in range(1, count + 1)]


def _list_sizes(description: PipelineDescription) -> str:
    sizes = sorted({tuple(description["native_size"]), tuple(description["max_size"]), *OPENAI_SIZES})
    listed = ", ".join(f"{width}x{height}" for width, height in sizes)
    max_width, max_height = description["max_size"]
    return f"auto, {listed}, and any with no more pixels than {max_width}x{max_height}"
