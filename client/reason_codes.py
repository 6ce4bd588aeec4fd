"""How a typed error crosses the network. Triton carries only a status and a text.

The status gives an error's class. But one status, 503 or UNAVAILABLE, has many causes that need different handling, so
its text ends in a reason code:

    the server is too busy to end this request within 60 s; retry after 3 s [reason=overloaded retry_after=3]

This is the only place that writes that ending or reads it.
"""

import re

from .errors import Reason, UnavailableError

_ENDING = re.compile(r" \[reason=(\w+)((?: \w+=\S+)*)\]\Z", re.ASCII)
# Triton puts this before the error of an ensemble's step.
_ENSEMBLE_PREFIX = re.compile(r"^in ensemble '[^']*', ")


def format_error(error: Exception) -> str:
    """Returns the text to send for an error: its message, and for an UnavailableError, its reason code."""
    if not isinstance(error, UnavailableError):
        return str(error)
    code = f"reason={error.reason.value}"
    if error.retry_after is not None:
        code += f" retry_after={error.retry_after:.0f}"
    return f"{error} [{code}]"


def parse_error(text: str) -> UnavailableError | None:
    """The inverse of `format_error`. Returns None for a text that has no reason code."""
    ending = _ENDING.search(text)
    if not ending:
        return None
    # A later version may add details, which are passed over.
    details = dict(detail.split("=", 1) for detail in ending[2].split())
    retry_after = None
    if details.get("retry_after", "").isdecimal():
        retry_after = float(details["retry_after"])
    return UnavailableError(without_ensemble_prefix(text[: ending.start()]), Reason(ending[1]), retry_after)


def without_ensemble_prefix(text: str) -> str:
    return _ENSEMBLE_PREFIX.sub("", text)
