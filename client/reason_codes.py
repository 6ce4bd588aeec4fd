"""How a typed error crosses the network. Triton carries only a status and a text, so the text ends in a reason code:

    the server is too busy to end this request within 60 s; retry after 3 s [reason=overloaded retry_after=3]
    row 0: steps must be from 1 to 500, not 0 [reason=invalid_input input=steps]

This is the only place that writes that ending or reads it.
"""

import re

from .errors import InvalidRequestError, PipelineNotFoundError, Reason, SdtritonError, ServerError, UnavailableError

# Only at the very end. A message may quote a user's text, but the server's own code always comes after that.
_ENDING = re.compile(r" \[reason=(\w+)((?: \w+=[\w.]+)*)\]\Z", re.ASCII)
# Triton puts this before the error of an ensemble's step.
_ENSEMBLE_PREFIX = re.compile(r"^in ensemble '[^']*', ")


def format_error(error: SdtritonError) -> str:
    """Returns the error's message with its reason code at the end."""
    reason, details = error.reason, ""
    if isinstance(error, InvalidRequestError):
        if error.input_name:
            details = f" input={error.input_name}"
    elif isinstance(error, UnavailableError):
        if error.retry_after is not None:
            details = f" retry_after={error.retry_after:.0f}"
    elif reason is Reason.UNKNOWN:
        reason = Reason.SERVER_ERROR
    return f"{error} [reason={reason.value}{details}]"


def parse_error(text: str) -> SdtritonError | None:
    """The inverse of `format_error`. Returns None for a text with no reason code, such as Triton's own errors."""
    ending = _ENDING.search(text)
    if not ending:
        return None
    message = without_ensemble_prefix(text[: ending.start()])
    reason = Reason(ending[1])
    details = dict(detail.split("=") for detail in ending[2].split())
    if reason is Reason.INVALID_INPUT:
        return InvalidRequestError(message, details.get("input"))
    if reason is Reason.PIPELINE_NOT_FOUND:
        return PipelineNotFoundError(message)
    if reason is Reason.SERVER_ERROR:
        return ServerError(message)
    retry_after = None
    if details.get("retry_after", "").isdigit():
        retry_after = float(details["retry_after"])
    return UnavailableError(message, reason, retry_after)


def without_ensemble_prefix(text: str) -> str:
    return _ENSEMBLE_PREFIX.sub("", text)
