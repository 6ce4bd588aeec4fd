"""Converts Triton's gRPC responses to the JSON that its HTTP routes would return."""

from typing import Any


def as_json(answer: Any) -> dict[str, Any]:
    """Converts a protobuf message, and returns an HTTP response's dict as it is.

    protobuf's own `MessageToDict` won't do: it writes 64-bit numbers as strings, where Triton writes numbers.
    """
    if isinstance(answer, dict):
        return answer
    fields = [field for field in answer.DESCRIPTOR.fields if not field.has_presence or answer.HasField(field.name)]
    return {field.name: _read_field(field, getattr(answer, field.name)) for field in fields}


def _read_field(field: Any, value: Any) -> Any:
    if field.message_type and field.message_type.GetOptions().map_entry:
        return {key: _read_one(field.message_type.fields_by_name["value"], value[key]) for key in value}
    if isinstance(value, str | bytes | int | float) or hasattr(value, "DESCRIPTOR"):
        return _read_one(field, value)
    return [_read_one(field, each) for each in value]


def _read_one(field: Any, value: Any) -> Any:
    if field.enum_type:
        known = field.enum_type.values_by_number.get(value)
        return known.name if known else value
    return as_json(value) if field.message_type else value
