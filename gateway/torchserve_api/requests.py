"""Translates the fields that a TorchServe handler used to read into a pipeline's inputs."""

import difflib
import json
from dataclasses import dataclass

from pydantic import ConfigDict, Field, create_model

from ...client.fields import FIELDS, Values
from ...client.schemas import PipelineDescription
from ..errors import ApiError, bad_request
from ..http.parsing import Fields
from ..inputs import PIPELINE_INPUTS, PYDANTIC_FIELDS, is_unset, object_as_text, validate

# What handlers call the inputs: TorchServe's two names for the payload, and then diffusers' keywords and OpenAI's.
_ALIASES = {
    "data": "init_image",
    "body": "init_image",
    "image": "init_image",
    "num_inference_steps": "steps",
    "controlnet_conditioning_scale": "control_scale",
    "mask": "mask_image",
}
IMAGE_FIELDS = {name for name in (*_ALIASES, *FIELDS) if FIELDS[_ALIASES.get(name, name)].kind == "image"}
_MAX_EXTRA_CHARACTERS = FIELDS["extra"].max_characters
# How like an input's name a field's must be, from 0 to 1, to count as a misspelling of it.
_MISSPELLING_LIKENESS = 0.85

_Inputs = create_model("Inputs", __config__=ConfigDict(allow_inf_nan=False), **PYDANTIC_FIELDS)
# This describes the body on the OpenAPI page.
Prediction = create_model(
    "Prediction",
    data=(bytes | None, Field(None, description="The photo. Fields that are not listed here go into `extra`.")),
    **PYDANTIC_FIELDS,
)


@dataclass(frozen=True)
class PredictionRequest:
    """A validated request to `/predictions/{name}`."""

    inputs: Values
    # For each input that came under another name, that name, such as {"init_image": "data"}.
    sent_as: dict[str, str]
    # The fields that name no input, and went into `extra`.
    other_fields: list[str]

    def check_spelling(self, description: PipelineDescription) -> None:
        """Rejects a misspelt input, unless the pipeline has hooks, which may read a field of any name."""
        if "extra" in description.get("inputs", ()):
            return
        for name in self.other_fields:
            if meant := difflib.get_close_matches(name[:40], PIPELINE_INPUTS, 1, _MISSPELLING_LIKENESS):
                raise bad_request(f"{name[:40]!r} is not an input, and no hook reads it; did you mean {meant[0]}?")


def parse_prediction(body: Fields, query: Fields) -> PredictionRequest:
    """Checks a request's fields, of which the body's outrank the query's. It raises ApiError for a wrong one."""
    if not body and "prompt" not in query:
        # With a default prompt, a request that lost its photo would otherwise get an unrelated picture.
        raise bad_request("The request is empty; send a photo as the body or as a form's `data`, or send a prompt")
    given: Fields = {}
    others: Fields = {}
    sent_as: dict[str, str] = {}
    fields = {**query, **body}
    aliases = {**_ALIASES, **dict.fromkeys(_photo_under_another_name(fields), "init_image")}
    for field, value in fields.items():
        name = aliases.get(field, field)
        if name in IMAGE_FIELDS and value in (b"", ""):
            raise bad_request(f"{field[:40]} is empty; send the image's file, or leave the field out")
        if isinstance(value, bytes) and name not in IMAGE_FIELDS:
            value = as_text(field, value)
        if name not in PIPELINE_INPUTS:
            others[field] = value
        elif not is_unset(name, value):
            if name in given:
                raise bad_request(f"Send either {sent_as[name]} or {field}, not both")
            given[name], sent_as[name] = value, field[:40]
    try:
        inputs = {name: value for name, value in validate(given, _Inputs).items() if value is not None}
    except ApiError as error:
        raise name_as_sent(error, sent_as) from None
    if others:
        inputs["extra"] = _merge_extra(others, inputs.get("extra", "{}"))
    return PredictionRequest(inputs, sent_as, list(others))


def name_as_sent(error: ApiError, sent_as: dict[str, str]) -> ApiError:
    """Rewrites an error about an input, so that it names the field that the caller sent."""
    if error.param in sent_as:
        return bad_request(str(error).replace(error.param, sent_as[error.param], 1))
    return error


def as_text(field: str, value: bytes) -> str:
    """Decodes a field that is no image. `requests` sends even a prompt as a file, if it is given in `files`."""
    try:
        return value.decode("utf-8-sig")
    except UnicodeDecodeError:
        images = "data, mask_image or control_image"
        raise bad_request(f"{field[:40]!r} must be UTF-8 text; send an image as {images}") from None


def _photo_under_another_name(fields: Fields) -> list[str]:
    """Returns the name of a form's only unknown file, such as `file` or `photo`, if no known field has the photo."""
    if any(_ALIASES.get(name, name) == "init_image" for name in fields):
        return []
    unknown = fields.keys() - PIPELINE_INPUTS.keys() - _ALIASES.keys()
    # Every image file has a zero among its bytes, and no text has.
    files = [name for name in unknown if isinstance(fields[name], bytes) and b"\0" in fields[name]]
    return files if len(files) == 1 else []


def _merge_extra(others: Fields, extra: str) -> object:
    """Returns the text of `extra`, with the fields that name no input added to it."""
    try:
        merged = object_as_text({**others, **json.loads(extra)})
    except (ValueError, TypeError, RecursionError):
        raise bad_request('extra must be a JSON object, such as {"style": "ink"}') from None
    if len(str(merged)) > _MAX_EXTRA_CHARACTERS:
        longest = max(others, key=lambda name: len(str(others[name])))
        raise bad_request(
            f"{longest[:40]!r} is not an input, so it goes into extra, which holds at most {_MAX_EXTRA_CHARACTERS:,} "
            "characters; send an image as data, mask_image or control_image"
        )
    return merged
