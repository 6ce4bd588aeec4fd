"""What `generate` returns."""

import io
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from PIL import Image


@dataclass(frozen=True)
class Result:
    """One generated image: its file as the server encoded it, and the settings that made it."""

    data: bytes = field(repr=False)
    info: dict[str, Any]

    @cached_property
    def image(self) -> Image.Image:
        image = Image.open(io.BytesIO(self.data))
        image.load()
        return image
