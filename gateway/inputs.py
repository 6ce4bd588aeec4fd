"""Declares a pipeline's inputs to pydantic, and checks them. OpenAI's routes and TorchServe's take them as fields."""

import json
from typing import Annotated, Any, Literal, TypeGuard

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, WithJsonSchema

from ..client.errors import InvalidRequestError
from ..client.fields import FIELDS
from ..client.fields import Field as PipelineInput
from ..client.schemas import PipelineDescription
from .errors import bad_request
from .http.parsing import Fields

PIPELINE_INPUTS = {name: field for name, field in FIELDS.items() if name != "output_encoding"}


def object_as_text(value: object) -> object:
    """Returns a JSON object's text, and any other value as it is. A caller may send `extra` as either."""
    if isinstance(value, dict):
        # Escapes would count against the limit on characters.
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return value


def _as_pydantic_field(field: PipelineInput) -> tuple[Any, Any]:
    """Returns the type and the Field that declare one of the pipeline's inputs to pydantic."""
    kind: Any = {"text": str, "image": bytes, "integer": int, "number": float}[field.kind]
    if field.choices:
        kind = Literal[field.choices]
    elif field.bounds:
        kind = Annotated[kind, Field(ge=field.bounds[0], le=field.bounds[1])]
    elif field.kind == "text":
        kind = Annotated[kind, Field(max_length=field.max_characters)]
    if field.name == "extra":
        text_or_object = [{"type": "string", "maxLength": field.max_characters}, {"type": "object"}]
        kind = Annotated[kind, BeforeValidator(object_as_text), WithJsonSchema({"anyOf": text_or_object})]
    return kind | None, Field(None, description=field.help)


# The arguments of pydantic's `create_model`. Each is optional, since only the pipeline knows which it needs.
PYDANTIC_FIELDS: dict[str, Any] = {name: _as_pydantic_field(field) for name, field in PIPELINE_INPUTS.items()}


def is_unset(name: str, value: object) -> bool:
    """Returns whether a value means "use the default", as it would to the Triton model. A form sends -1 as text."""
    is_number = name in PIPELINE_INPUTS and PIPELINE_INPUTS[name].datatype != "BYTES"
    return value is None or (value == "" and name != "prompt") or (is_number and value in (-1, "-1"))


def is_several(value: object) -> TypeGuard[list[Any]]:
    return isinstance(value, list) and len(value) > 1


def validate(fields: Fields, schema: type[BaseModel]) -> Fields:
    """Returns every field of the schema, with its type and default applied, or raises for the first wrong one."""
    try:
        return dict(schema.model_validate(fields))
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
    name = str(problem["loc"][0])
    if name == "extra" and problem["type"] == "string_type":
        raise bad_request('extra must be one JSON object, such as {"style": "ink"}, or its text', name)
    if is_several(fields[name]):
        raise bad_request(f"{name} was sent {len(fields[name])} times, and the server takes one", name)
    if name == "size":
        raise bad_request("size must be auto or WIDTHxHEIGHT, such as 512x512", name)
    raise bad_request(f"{name}: {problem['msg']}", name)


def check_prompt(has_prompt: bool, description: PipelineDescription) -> None:
    """Rejects a request with no prompt, unless the pipeline has a default one, or a hook that may set it."""
    # A replica of the last release lists no required inputs.
    if not has_prompt and "prompt" in description.get("required_inputs", ["prompt"]):
        raise InvalidRequestError("prompt is required, since the pipeline has no default prompt; it may be empty")
