"""Carries a stage's line about a request to the supervisor's log, through Triton's standard output."""

import json
import os
import sys
from typing import Any

from ...client.errors import InvalidRequestError, UnavailableError
from ...client.fields import input_at_fault

_PREFIX = "sdtriton request "


def write_request_line(fields: dict[str, object]) -> None:
    # In one short write, which a pipe never mixes with another process's.
    os.write(sys.stdout.fileno(), f"{_PREFIX}{json.dumps(fields)}\n".encode())


def parse_request_line(line: str) -> dict[str, Any] | None:
    """Returns None for any other line of Triton's output."""
    try:
        return json.loads(line.removeprefix(_PREFIX)) if line.startswith(_PREFIX) else None
    except ValueError:
        return None


def reason_for_log(error: Exception) -> str:
    """Names an error's cause without its message, which may quote a prompt."""
    if isinstance(error, UnavailableError):
        return error.reason.value
    if isinstance(error, InvalidRequestError):
        return " ".join(filter(None, ["invalid_value", input_at_fault(error)]))
    return "server_error"
