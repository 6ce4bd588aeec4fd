"""After the move: what is left of handler.py. See docs/moving.md."""

from PIL import ImageOps

from sdtriton.client import InvalidRequestError

LONGEST_SIDE = 512
FRAMES = ("white", "black")


def before(request):
    if request.extra.get("frame", "white") not in FRAMES:
        raise InvalidRequestError("frame must be white or black")
    if request.init_image is None:
        raise InvalidRequestError("send a photo")
    photo = ImageOps.autocontrast(request.init_image)
    scale = LONGEST_SIDE / max(photo.size)
    request.init_image = photo.resize([max(8, round(side * scale / 8) * 8) for side in photo.size])
    request.width, request.height = request.init_image.size
    request.output_format = "jpeg"


def after(request, result):
    result.image = ImageOps.expand(result.image, 16, request.extra.get("frame", "white"))
