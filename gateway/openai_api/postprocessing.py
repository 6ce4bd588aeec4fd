"""What OpenAI's callers expect of a picture, beyond what a pipeline does: any standard size, and any compression."""

import asyncio
import math
from dataclasses import dataclass, replace
from typing import Any

from PIL import Image

from ...client import Result
from ...client.fields import Values
from ...client.image_encoding import encode_image
from ..errors import ApiError
from .requests import OPENAI_SIZES, Order


@dataclass(frozen=True)
class Finishing:
    # For each picture, what the pipeline is asked.
    inputs: list[Values]
    # These are set where the gateway has work to do on the pipeline's PNG.
    output_format: str | None = None
    enlarged_size: tuple[int, int] | None = None
    quality: int | None = None

    @classmethod
    def plan(cls, order: Order, details: dict[str, Any]) -> "Finishing":
        """`details` describes the pipeline."""
        first = order.inputs[0]
        output_format, size = first.get("output_format", "png"), (first.get("width"), first.get("height"))
        changes: Values = {}
        enlarged_size = None
        if order.sent_as.get("width") == "size" and size in OPENAI_SIZES:
            drawn_size = _largest_of_shape(size, details["max_size"])
            if drawn_size != size:
                changes, enlarged_size = {"width": drawn_size[0], "height": drawn_size[1]}, size
        if not enlarged_size and (order.compression is None or output_format == "png"):
            return cls(order.inputs)
        inputs = [{**values, **changes, "output_format": "png"} for values in order.inputs]
        return cls(inputs, output_format, enlarged_size, order.compression)

    async def finish(self, result: Result) -> Result:
        if result.info["flagged"]:
            message = (
                f"The safety checker flagged the picture of seed {result.info['seed']}; try another prompt or seed"
            )
            raise ApiError(400, "moderation_blocked", message)
        return await asyncio.to_thread(self._convert, result, self.output_format) if self.output_format else result

    def _convert(self, result: Result, output_format: str) -> Result:
        picture, info = result.image, {**result.info, "output_format": output_format}
        if self.enlarged_size:
            note = f"the picture was drawn at {picture.width}x{picture.height}, the pipeline's limit, and enlarged"
            picture = picture.resize(self.enlarged_size, Image.Resampling.LANCZOS)
            info |= {"width": picture.width, "height": picture.height, "warnings": [*info["warnings"], note]}
        return replace(result, data=encode_image(picture, output_format, self.quality), info=info)


def _largest_of_shape(size: Any, max_size: list[int]) -> tuple[int, int]:
    """A pipeline takes any size within the area of `max_size`, with sides up to twice its longer one."""
    scale = min(1, math.sqrt(math.prod(max_size) / math.prod(size)), 2 * max(max_size) / max(size))
    return max(1, int(size[0] * scale)), max(1, int(size[1] * scale))
