"""What `generate` returns, and what it gives to `on_preview`."""

import io
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from PIL import Image

# Wherever previews wait for a reader, the newest few are kept and the rest are dropped. OpenAI's API sends at most 3.
PREVIEWS_KEPT = 3
# These keys of `info` say how one request went, and are not needed to generate its image again.
_NOT_SETTINGS = (
    "timings",
    "device_seconds",
    "predicted_seconds",
    "rows_a_call",
    "output_encoding",
    "drawn_size",
    "region",
    "version",
)


@dataclass(frozen=True)
class _ImageFile:
    data: bytes = field(repr=False)

    @cached_property
    def image(self) -> Image.Image:
        image = Image.open(io.BytesIO(self.data))
        image.load()
        return image


@dataclass(frozen=True)
class Result(_ImageFile):
    """One generated image: its file as the server encoded it, and the settings that made it."""

    info: dict[str, Any]

    @property
    def settings(self) -> dict[str, Any]:
        """The part of `info` that is worth keeping with the image, to generate it again."""
        settings = {key: value for key, value in self.info.items() if key not in _NOT_SETTINGS}
        if self.info.get("region"):
            # They are the photo's own size, which is too large to ask for.
            del settings["width"], settings["height"]
        return settings


@dataclass(frozen=True)
class Preview(_ImageFile):
    """A small file that shows what the model expects the image to be, after `step` of `steps`."""

    step: int
    steps: int
