"""Does what OpenAI's callers expect and a pipeline doesn't do: any of OpenAI's sizes, and any compression."""

import asyncio
import io
from contextlib import suppress

import pybase64
from PIL import ExifTags, Image

from ...client import Result
from ...client.fields import Values
from ...client.image_encoding import LONGEST_SIDES, encode_image
from ...client.schemas import PipelineDescription
from ..errors import bad_request
from ..pictures import reject_if_flagged
from ..sizes import Size, scale_to_limit
from .requests import OPENAI_SIZES, ImageRequest


class Postprocessor:
    """Enlarges and compresses one request's images where that is needed. For most requests it changes nothing."""

    def __init__(self, request: ImageRequest, description: PipelineDescription) -> None:
        first = request.inputs[0]
        self._inputs = request.inputs
        self._output_format = first.get("output_format", "png")
        self._quality = request.compression
        # What the pipeline is sent in place of the caller's inputs. None leaves one out.
        self._changes: Values = {}
        # These are set if the caller chose one of OpenAI's sizes, and it is too large for the pipeline.
        self._generated_size: Size | None = None
        self._enlarged_size: Size | None = None
        if request.sent_as.get("width") == "size":
            size = (first["width"], first["height"])
            if size in OPENAI_SIZES and (fitted := _shrink_to_fit(size, description["max_size"])) != size:
                self._plan_enlarging(fitted, size, can_restore="restore_size" in description.get("inputs", ()))
        if self._enlarged_size or self._quality is not None:
            # An image that is to be encoded again must lose nothing the first time.
            self._changes["output_format"] = "png"

    def pipeline_inputs(self) -> list[Values]:
        """Returns what to send to the pipeline for each image."""
        return [{**values, **self._changes} for values in self._inputs]

    async def process(self, result: Result) -> Result:
        """Returns the image as the caller asked for it."""
        reject_if_flagged(result)
        file_format = result.info["output_format"]
        # Any other format is the caller's already, or a hook's choice.
        if file_format == "png" and "output_format" in self._changes:
            file_format = self._output_format
        if self._enlarged_size or (self._quality is not None and file_format != "png"):
            return await asyncio.to_thread(self._reencode, result, file_format)
        return result

    def _plan_enlarging(self, fitted: Size, size: Size, can_restore: bool) -> None:
        first = self._inputs[0]
        self._changes = {"width": fitted[0], "height": fitted[1]}
        if first.get("restore_size") and "init_image" in first:
            return
        # Enlarging would blur what a mask keeps. If the photo has this very size, the pipeline can paste into it.
        photo = _read_header(first["init_image"]) if can_restore and "init_image" in first else None
        is_photos_size = photo is not None and _upright_size(photo) == size
        if is_photos_size and "mask_image" in first:
            self._changes = {"width": None, "height": None}
        elif photo and is_photos_size and photo.has_transparency_data:
            self._changes["restore_size"] = 1
        else:
            self._generated_size, self._enlarged_size = fitted, size

    def _reencode(self, result: Result, file_format: str) -> Result:
        image, warnings = result.image, list(result.info["warnings"])
        if self._enlarged_size and image.size == self._generated_size:
            warnings.append(
                f"the picture was drawn at {image.width}x{image.height}, the pipeline's limit, and enlarged"
            )
            image = image.resize(self._enlarged_size, Image.Resampling.LANCZOS)
        elif self._enlarged_size:
            warnings.append(f"a hook gave the picture the size {image.width}x{image.height}, so it was not enlarged")
        if max(image.size) > LONGEST_SIDES[file_format]:
            message = f"output_format {file_format} can't hold a picture of {image.width}x{image.height}; ask for png"
            raise bad_request(message, "output_format")
        if image.mode == "RGBA" and file_format == "jpeg":
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
        changes = {"output_format": file_format, "width": image.width, "height": image.height, "warnings": warnings}
        return Result(encode_image(image, file_format, self._quality), result.info | changes)


def _read_header(photo: bytes) -> Image.Image | None:
    """Opens a photo in one of OpenAI's formats, raw or in base64, and decodes no pixels. Returns None for any other."""
    try:
        if photo[:64].isascii() and b"\0" not in photo[:64]:
            photo = pybase64.b64decode(photo.rpartition(b",")[2] + b"==")
        return Image.open(io.BytesIO(photo), formats=("PNG", "JPEG", "WEBP"))
    except Exception:  # The pipeline will say what is wrong with it.
        return None


def _upright_size(photo: Image.Image) -> Size:
    # A PNG's own method would decode it whole.
    with suppress(Exception):
        if Image.Image.getexif(photo).get(ExifTags.Base.Orientation) in (5, 6, 7, 8):
            return photo.height, photo.width
    return photo.size


def _shrink_to_fit(size: Size, max_size: list[int]) -> Size:
    scale = scale_to_limit(size, max_size)
    return max(1, int(size[0] * scale)), max(1, int(size[1] * scale))
