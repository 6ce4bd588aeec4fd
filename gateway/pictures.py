"""Answers with a picture's own bytes, and reads the Accept header that asks for them."""

import json
import re

from starlette.responses import Response

from ..client import Result
from ..client.fields import FIELDS
from .errors import ApiError

FORMATS = FIELDS["output_format"].choices
_QUALITY = re.compile(r";\s*q\s*=\s*(\d*\.?\d+)")
# A proxy refuses a response whose headers pass a few KB.
_MAX_WARNINGS = 5
_MAX_WARNING_CHARACTERS = 300


class Accept:
    """A request's Accept header."""

    def __init__(self, header: str) -> None:
        self._quality_by_range: dict[str, float] = {}
        for entry in header.lower().replace("image/jpg", "image/jpeg").split(","):
            quality = _QUALITY.search(entry)
            self._quality_by_range[entry.partition(";")[0].strip()] = float(quality[1]) if quality else 1
        # A browser's address bar and Java's HttpURLConnection list HTML and pictures, whatever they are calling.
        if "text/html" in self._quality_by_range:
            self._quality_by_range = {"*/*": 1}

    @property
    def allows_json(self) -> bool:
        return self._rank("application/json")[0] > 0

    @property
    def prefers_picture(self) -> bool:
        """Whether it ranks some kind of picture above JSON."""
        ranges = [each for each in self._quality_by_range if each.startswith("image/")]
        return any(self._rank(each) > self._rank("application/json") for each in ranges)

    def allows_format(self, file_format: str) -> bool:
        return self._rank(f"image/{file_format}")[0] > 0

    @property
    def preferred_format(self) -> str | None:
        """The file format that it ranks highest. It is None if all rank the same, which leaves it to the pipeline."""
        ranks = {each: self._rank(f"image/{each}") for each in FORMATS}
        if len(set(ranks.values())) == 1:
            return None
        return max(FORMATS, key=lambda each: ranks[each])

    def _rank(self, media_type: str) -> tuple[float, int]:
        """Returns the q-value of the most specific range that matches, and then how specific that range is."""
        for media_range in (media_type, f"{media_type.partition('/')[0]}/*", "*/*"):
            if media_range in self._quality_by_range:
                quality = self._quality_by_range[media_range]
                return quality, 2 - media_range.count("*") if quality else 0
        return 0, 0


def reject_if_flagged(result: Result) -> None:
    """A picture that the safety checker withheld is an error, as it is at OpenAI."""
    if result.info["flagged"]:
        message = f"The safety checker flagged the picture of seed {result.info['seed']}; try another prompt or seed"
        raise ApiError(400, "moderation_blocked", message)


def picture_response(result: Result) -> Response:
    """Returns the file. The parts of `info` that a caller can't do without are headers."""
    info = result.info
    response = Response(result.data, media_type=f"image/{info['output_format']}", headers={"Cache-Control": "no-store"})
    response.headers["X-Seed"] = str(info["seed"])
    # A replica of the last release names no version.
    if "version" in info:
        response.headers["X-Pipeline-Version"] = str(info["version"])
    for warning in info["warnings"][:_MAX_WARNINGS]:
        # A warning may quote the caller's text, which JSON's escapes keep to one line of ASCII.
        response.headers.append("X-Warning", json.dumps(warning)[1:-1][:_MAX_WARNING_CHARACTERS].strip())
    return response
