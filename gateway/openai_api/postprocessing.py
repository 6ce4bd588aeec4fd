"""Does what OpenAI's callers expect and a pipeline doesn't do: any of OpenAI's sizes, and any compression."""

import asyncio
import math
from dataclasses import replace

from PIL import Image

from ...client import Result
from ...client.fields import Values
from ...client.image_encoding import encode_image
from ...client.schemas import PipelineDescription
from ..pictures import reject_if_flagged
from .requests import OPENAI_SIZES, ImageRequest

Size = tuple[int, int]


class Postprocessor:
    """Enlarges and compresses one request's images where that is needed. For most requests it changes nothing."""

    def __init__(self, request: ImageRequest, description: PipelineDescription) -> None:
        first = request.inputs[0]
        self._inputs = request.inputs
        self._output_format = first.get("output_format", "png")
        self._quality = request.compression
        # These are set if the caller chose one of OpenAI's sizes, and it is too large for the pipeline.
        self._generated_size: Size | None = None
        self._enlarged_size: Size | None = None
        if request.sent_as.get("width") == "size":
            size = (first["width"], first["height"])
            if size in OPENAI_SIZES and (fitted := _shrink_to_fit(size, description["max_size"])) != size:
                self._generated_size, self._enlarged_size = fitted, size
        sets_quality = self._quality is not None and self._output_format != "png"
        self._reencodes = sets_quality or self._enlarged_size is not None

    def pipeline_inputs(self) -> list[Values]:
        """Returns what to send to the pipeline for each image. One that is to be encoded again is made as a PNG."""
        if not self._reencodes:
            return self._inputs
        changes: Values = {"output_format": "png"}
        if self._generated_size:
            changes["width"], changes["height"] = self._generated_size
        return [{**values, **changes} for values in self._inputs]

    async def process(self, result: Result) -> Result:
        """Returns the image as the caller asked for it."""
        reject_if_flagged(result)
        if self._reencodes:
            return await asyncio.to_thread(self._reencode, result)
        return result

    def _reencode(self, result: Result) -> Result:
        image = result.image
        info = {**result.info, "output_format": self._output_format}
        if self._enlarged_size:
            warning = f"the picture was drawn at {image.width}x{image.height}, the pipeline's limit, and enlarged"
            image = image.resize(self._enlarged_size, Image.Resampling.LANCZOS)
            info |= {"width": image.width, "height": image.height, "warnings": [*info["warnings"], warning]}
        return replace(result, data=encode_image(image, self._output_format, self._quality), info=info)


def _shrink_to_fit(size: Size, max_size: list[int]) -> Size:
    """Scales a size down, if it must, to one that the pipeline can generate.

    A pipeline takes any size within the area of `max_size`, with sides up to twice its longer one.
    """
    scale = min(1, math.sqrt(math.prod(max_size) / math.prod(size)), 2 * max(max_size) / max(size))
    return max(1, int(size[0] * scale)), max(1, int(size[1] * scale))
