"""Applies WebUI's settings for a mask, which a pipeline lacks, to the photo that is sent and to what comes back."""

import math

import numpy as np
from PIL import Image, ImageChops, ImageFilter, ImageOps

from ...client.fields import Values
from ...client.image_encoding import encode_image
from ...client.schemas import PipelineDescription
from ..errors import bad_request
from ..sizes import Size
from .fields import Img2Img
from .images import black_and_white, read_mask, read_photo
from .sizes import Sizes, choose_sizes, scale_size, shrink_to_limit
from .translation import RESIZE_MODES

# Left, top, right and bottom, as in Pillow.
Box = tuple[int, int, int, int]

# Each picture can be as large as the photo, and the response holds them all.
_MAX_RESPONSE_PIXELS = 100_000_000
# WebUI draws all that the blurred mask reaches, which is this many times `mask_blur` past its edge.
_BLUR_REACH = 2.5
_LANCZOS = Image.Resampling.LANCZOS


def blur_of(request: Img2Img) -> tuple[int, int]:
    """Across, and down."""
    if request.mask_blur is None:
        return request.mask_blur_x, request.mask_blur_y
    return request.mask_blur, request.mask_blur


class Inpainting:
    """One request's mask. Making one and `paste` decode the photo, so call them in a thread."""

    def __init__(self, request: Img2Img, sizes: Sizes | None, description: PipelineDescription) -> None:
        self._request = request
        # With `inpaint_full_res` the photo keeps its size, and `width` and `height` are for the region around the mask.
        self._resized_to = sizes.asked if sizes and not request.inpaint_full_res else None
        photo = read_photo(request.init_images[0])
        mask = self._read_mask(photo.size)
        photo = self._resize(photo)
        if request.count * photo.width * photo.height > _MAX_RESPONSE_PIXELS:
            message = f"batch_size x n_iter pictures may have at most {_MAX_RESPONSE_PIXELS // 10**6} megapixels in all"
            raise bad_request(message, "batch_size")

        if request.inpaint_full_res:
            room = choose_sizes(request, description).drawn
            self._region = _region_around(mask, request, room)
            mask = mask.crop(self._region)
            size = scale_size(mask.size, min(room[0] / mask.width, room[1] / mask.height))
        else:
            self._region = (0, 0, *photo.size)
            size = shrink_to_limit(photo.size, description)
        self.is_enlarged = not request.inpaint_full_res and size != photo.size
        self._opacity = _fade_inwards(mask, blur_of(request))

        region = photo.crop(self._region)
        if request.inpainting_fill == 0:
            region = _fill_from_surroundings(region, mask)
        self.inputs: Values = {
            "init_image": encode_image(region.resize(size, _LANCZOS), "png"),
            # The pipeline scales it, and keeps the thinnest stroke.
            "mask_image": encode_image(mask, "png"),
            "mask_format": "white",
            "width": size[0],
            "height": size[1],
        }

    def paste(self, drawn: Image.Image) -> Image.Image:
        """Returns the photo with what was drawn under the mask."""
        # It is decoded again, so that a request holds no whole photo while it waits.
        photo = self._resize(read_photo(self._request.init_images[0]))
        photo.paste(drawn.convert("RGB").resize(self._opacity.size, _LANCZOS), self._region, self._opacity)
        return photo

    def _read_mask(self, photo_size: Size) -> Image.Image:
        """Returns it at the size of the pictures, with white where they are repainted."""
        assert self._request.mask
        mask, (width, height) = read_mask(self._request.mask), photo_size
        if width != height and mask.size == (height, width):
            message = f"mask is {height}x{width}, and the upright photo is {width}x{height}; draw it on the upright one"
            raise bad_request(message, "mask")
        if self._request.inpainting_mask_invert:
            mask = ImageOps.invert(mask)
        mask = black_and_white(self._resize(mask.resize(photo_size, _LANCZOS)))
        if not mask.getbbox():
            raise bad_request("mask would repaint nothing of the picture; paint what should change in white", "mask")
        return mask

    def _resize(self, image: Image.Image) -> Image.Image:
        size, mode = self._resized_to, RESIZE_MODES[self._request.resize_mode]
        if size is None:
            return image
        if mode == "stretch":
            return image.resize(size, _LANCZOS)
        if mode == "crop":
            return ImageOps.fit(image, size, _LANCZOS)
        inner = scale_size(image.size, min(size[0] / image.width, size[1] / image.height))
        pixels = np.asarray(image.resize(inner, _LANCZOS))
        across, down = size[0] - inner[0], size[1] - inner[1]
        margins = [(down // 2, down - down // 2), (across // 2, across - across // 2), (0, 0)]
        return Image.fromarray(np.pad(pixels, margins[: pixels.ndim], "edge"))


def _region_around(mask: Image.Image, request: Img2Img, shape: Size) -> Box:
    """Returns the mask's bounds and the padding, widened to `shape` as far as the photo allows."""
    bounds = mask.getbbox()
    assert bounds
    margins = [request.inpaint_full_res_padding + round(_BLUR_REACH * blur) for blur in blur_of(request)]
    starts = [max(0, bounds[axis] - margins[axis]) for axis in (0, 1)]
    ends = [min(mask.size[axis], bounds[axis + 2] + margins[axis]) for axis in (0, 1)]
    scale = max((ends[axis] - starts[axis]) / shape[axis] for axis in (0, 1))
    for axis in (0, 1):
        side = min(mask.size[axis], math.ceil(scale * shape[axis] - 1e-9))
        centred = (starts[axis] + ends[axis] - side) // 2
        starts[axis] = min(max(0, centred), mask.size[axis] - side)
        ends[axis] = starts[axis] + side
    return starts[0], starts[1], ends[0], ends[1]


def _fade_inwards(mask: Image.Image, blur: tuple[int, int]) -> Image.Image:
    """Returns how much of what was drawn shows at each pixel. The edge is soft, but nothing shows outside the mask."""
    # Halved, so that the fade is about `blur` pixels wide. A wider one leaves a ghost of what was painted over.
    blurred = mask.filter(ImageFilter.GaussianBlur((blur[0] / 2, blur[1] / 2)))
    # Stretched to the full range, so that the edge has no step, and a thin stroke isn't blurred away.
    return ImageChops.multiply(ImageOps.autocontrast(blurred, mask=mask), mask)


def _fill_from_surroundings(photo: Image.Image, mask: Image.Image) -> Image.Image:
    """Replaces what is under the mask with a smooth blend of the colours around it."""
    # Halving averages only the pixels that are kept, so in the smallest image the hole has closed.
    halves = [Image.merge("RGBA", [*photo.split(), ImageOps.invert(mask)])]
    while max(halves[-1].size) > 1:
        half = halves[-1].reduce(2)
        half.putalpha(half.getchannel("A").point(lambda level: min(255, 4 * level)))
        halves.append(half)
    filled = Image.new("RGB", (1, 1), "grey")
    for half in reversed(halves):
        filled = filled.resize(half.size, Image.Resampling.BILINEAR)
        filled.paste(half, mask=half)
    return filled
