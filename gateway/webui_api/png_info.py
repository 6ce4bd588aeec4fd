"""Answers `png-info`, which reads the settings text back from a picture."""

from typing import Any

from pydantic import BaseModel

from ..errors import bad_request
from .images import open_image
from .infotext import read_infotext

_MAX_TEXT_CHARACTERS = 2**20


class PngInfo(BaseModel):
    """The route's body."""

    image: bytes


def describe_png(request: PngInfo) -> dict[str, Any]:
    with open_image("image", request.image) as image:
        # Only a PNG has the attribute.
        texts = dict(getattr(image, "text", {}))
    if sum(map(len, texts.values())) > _MAX_TEXT_CHARACTERS:
        raise bad_request(f"image may hold at most {_MAX_TEXT_CHARACTERS >> 20} MB of text", "image")
    infotext = texts.pop("parameters", "")
    return {"info": infotext, "items": texts, "parameters": read_infotext(infotext)}
